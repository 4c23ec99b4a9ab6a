# How fine_tune.py's chats are ingested: the column "messages" becomes ids, and labels for the assistant's turns.
tokenize:
  tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
  chat: true
  to: input_ids
keep: [input_ids, labels]
