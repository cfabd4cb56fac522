"""Matrix layouts and products, linear inequalities, and coordinate descent."""
