"""What a job reads, as picklable values: a scan of each dataset, and the plan of an epoch."""
