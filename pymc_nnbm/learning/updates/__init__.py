"""One update of A and b: the local likelihood, its metric, and the limits that keep Z finite."""
