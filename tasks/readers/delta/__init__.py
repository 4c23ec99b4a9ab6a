"""Delta Lake tables: the log lists the live files, and each file is read under the table's schema."""
