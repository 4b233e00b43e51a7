"""The backends that `optimize_for` knows by name."""
