"""The one Parquet reader, for ingestion and for reading in place."""
