"""Boosted trees. This file imports nothing, so that `forest` loads without LightGBM."""
