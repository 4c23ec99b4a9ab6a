"""shardmill beside other data loaders. docs/benchmarks.md gives the method and the results."""
