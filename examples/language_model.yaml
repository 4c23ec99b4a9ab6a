# How language_model.py ingests each corpus: it stores the tokens of the column "text", and nothing else.
tokenize:
  tokenizer: openai-community/gpt2
  end_token: <|endoftext|>
keep: [tokens]
