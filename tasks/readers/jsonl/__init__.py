"""Readers for JSON Lines, and for `.json` files that contain one array."""
