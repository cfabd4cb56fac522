"""Lowers a PyMC model to a `Density`, in three stages: `frontend`, `analysis` and `backend`."""
