"""Run one with `python -m examples.NAME` from the root of the checkout."""
