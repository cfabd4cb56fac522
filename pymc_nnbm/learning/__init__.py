"""Maximum likelihood for A and b, on standardized columns. Visible units precede hidden units."""
