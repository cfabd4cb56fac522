"""Sampling of a few hyperparameters with x integrated out."""
