"""Conversion of users' files into store entries."""
