"""Quadrature and importance sampling for log Z and box probabilities."""
