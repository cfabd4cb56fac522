"""Tractable approximations of a density, used to build proposals and estimates."""
