"""Compiled inner loops, independent of tuning, progress reporting and storage."""
