"""All file I/O and listings. A backend makes one attempt at each request, and the modules here retry it."""
