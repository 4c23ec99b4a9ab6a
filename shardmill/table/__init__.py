"""A dataset as a versioned table: commits, segments, tags, history and garbage collection."""
