"""Read blocks: from a dataset's chunks, or from the row groups of Parquet files that are read in place."""
