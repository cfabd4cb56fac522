"""Compilation options, the disk cache, and calls through pointers."""
