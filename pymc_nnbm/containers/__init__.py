"""Conversion of input tables to arrays, and of draws to ArviZ containers."""
