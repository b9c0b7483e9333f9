"""The exact, anytime solver for tree ensembles."""
