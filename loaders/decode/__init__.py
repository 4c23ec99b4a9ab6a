"""Opt-in decoding of a column's values into tensors."""
