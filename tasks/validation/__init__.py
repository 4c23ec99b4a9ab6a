"""The checks that rows must pass: declared rules, lossless casts, and compatibility with existing columns."""
