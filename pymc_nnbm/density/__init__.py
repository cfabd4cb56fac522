"""The representation of a density: its matrix, its support, and their validity checks."""
