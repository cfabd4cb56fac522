"""Choosing moves for a target, and running chains with them."""
