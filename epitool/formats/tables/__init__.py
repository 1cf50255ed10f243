"""Delimited tables: sources, schemas, detection, reading and writing."""
