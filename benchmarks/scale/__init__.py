"""How costs grow with the data: `python -m benchmarks scale`. `cells.CELLS` lists the measurements."""
