"""The benchmark for a host with a GPU and many cores: `python -m benchmarks.gpu`."""
