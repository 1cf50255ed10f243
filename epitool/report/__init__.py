"""Matplotlib figures and the HTML report."""
