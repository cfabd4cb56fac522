"""The PyMC distributions, with their transforms, log densities and precision matrices."""
