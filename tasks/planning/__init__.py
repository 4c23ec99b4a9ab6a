"""The plan stage: which shards to add, replace, rename and prune."""
