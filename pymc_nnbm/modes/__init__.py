"""The search for local maxima, and the mixture that is fitted to what it finds."""
