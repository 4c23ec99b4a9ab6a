"""Convert texts and chats to token ids: a tokenizer's files, its engines, and its chat template."""
