"""Batching policies, which turn selected rows into *elements*: the unit of shuffling, counting and batching.

`policy.py` defines the interface. Code outside this package never tests a policy's type.
"""
