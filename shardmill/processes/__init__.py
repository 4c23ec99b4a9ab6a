"""Worker processes that need no `__main__` guard, and that never outlive their parent."""
