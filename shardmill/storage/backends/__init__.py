"""The storage backends: local files, S3, GCS, Azure, HTTP, the Hub and any other in fsspec."""
