"""Approximations of a log Z that depends on unknown parameters, cheap enough for every move."""
