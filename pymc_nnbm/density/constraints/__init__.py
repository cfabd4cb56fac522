"""Linear constraints: parsing, feasibility, and the coordinates of the feasible region."""
