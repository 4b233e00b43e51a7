"""All knowledge of JAX versions, and of how primitives hold their bodies."""
