"""Assembles the `Density`, compiles its functions, and verifies it against the model."""
