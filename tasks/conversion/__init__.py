"""The conversion stage: read shards, check their rows, write chunks, and checkpoint the finished work."""
