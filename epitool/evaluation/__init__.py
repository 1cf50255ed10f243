"""Splits, metrics, confidence intervals and negative sampling, on arrays."""
