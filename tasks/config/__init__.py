"""The settings of an ingestion: their models, and loading them from YAML."""
