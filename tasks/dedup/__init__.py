"""The deduplicate stage: finding and dropping duplicate and deleted rows by the hashes of their values."""
