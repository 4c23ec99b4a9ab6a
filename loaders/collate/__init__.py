"""From gathered Arrow columns to the batches or rows that the user gets."""
