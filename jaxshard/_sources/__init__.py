"""Data sets as blocks of records: how to index each format, and how to read it."""
