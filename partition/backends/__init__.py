"""The engines that take a region away from XLA."""
