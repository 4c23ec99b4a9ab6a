"""Discovery of media files, which are grouped into samples and file sets."""
