"""CSV and TSV, for shards and for the metadata of media files."""
