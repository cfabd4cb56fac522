"""The PyMC step method, and the blocks of variables that it updates."""
