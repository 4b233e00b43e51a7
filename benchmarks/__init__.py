"""Run one with `python -m benchmarks.NAME` from the root of the checkout."""
