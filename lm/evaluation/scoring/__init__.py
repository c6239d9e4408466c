"""`lm score`. Start at `path.py`: it chooses an example format, and that format's scorer."""
