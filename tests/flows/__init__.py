"""A package, so that the servers of these tests stop when the last of them ends."""
