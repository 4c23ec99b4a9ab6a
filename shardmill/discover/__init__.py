"""Decide which files are data. Ingestion and the loader's Parquet source share this code, so they agree."""
