"""The content of `shardmill info`, `head` and `report`. It needs only the base installation."""
