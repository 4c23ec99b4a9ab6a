"""Hold the open fragments as a table of addresses, and gather elements from them in any order."""
