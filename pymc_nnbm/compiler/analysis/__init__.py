"""Passes over a PyTensor graph: constant folding, degree, quadratic terms and dependencies."""
