"""Special functions, and the normal and truncated normal distributions in one dimension."""
