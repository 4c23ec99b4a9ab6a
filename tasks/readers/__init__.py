"""Streaming readers, one for each input format. A reader returns a value unchanged, or reports an error."""
