"""Readers and writers of external formats. Coordinates become 0-based and half-open here."""
