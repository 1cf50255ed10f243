"""Threads, compilation, digests and progress reporting."""
