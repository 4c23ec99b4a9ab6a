"""Which elements are read, and in what order. Every function here is pure: none performs I/O.

An epoch is one *global stream* of elements, and a position in it is one integer.

- `selection` defines which rows are read: a filter, a split and a subset.
- `lane_assignment` permutes the fragments, and partitions them into lanes of equal element count.
- `lane` shuffles the elements of one lane within a shuffle buffer of its fragments.
- The global stream takes one element from each lane, round-robin.
- `steps` partitions the global stream into steps, and each step into the ranks' batches.
- `interleave` merges the streams of several datasets, and `cursor` records each one's progress.

Saved loader states store positions in these orders, so a change to an order requires a new state format.
"""
