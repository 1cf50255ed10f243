"""Scoring and selection of a sample's element-gene links. This package needs no store."""
