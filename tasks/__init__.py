"""The stages of ingestion, the executors that run them, and maintenance operations."""
