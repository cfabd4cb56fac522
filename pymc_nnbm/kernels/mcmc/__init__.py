"""The state of a chain, its log density, and the building blocks of moves."""
