"""Numeric features of pairs, computed from peaks, motifs and k-mers."""
