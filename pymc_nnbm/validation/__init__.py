"""Parsing and validation of user arguments and their labels."""
