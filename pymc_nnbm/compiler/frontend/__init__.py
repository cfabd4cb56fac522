"""Collects the free variables and logp terms of a model, and partitions the variables."""
