"""A functional graph compiler for JAX."""
