"""Where the stages' tasks run: one `Executor` protocol, implemented by forked processes and by Dask."""
