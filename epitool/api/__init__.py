"""The Python API: a module per command, none of which imports another.

A small result is a `RowList`, and a large one a `TableStream` (see `formats.rows`).
"""
