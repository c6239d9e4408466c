"""Pretraining. `step.py` has the mathematics, and `loop.py` what happens around it."""
