"""Leakage and shortcut checks, verdicts, run comparison and score import."""
