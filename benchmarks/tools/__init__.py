"""One adapter for each tool, imported only in that tool's environment.

An adapter has `iter_batches(job)`, which returns an epoch's batches, and `PRELOAD`, the modules that the
tool would import on first use. Those with a storage format have `convert(job)`, and those with random access
`make_indexer(job)`, which returns a function from indices to rows.
"""
