"""The steps that change rows: the user's function, resizing and tokenising."""
