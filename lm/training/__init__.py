"""Pretraining. `step.py` has the mathematics, `loop.py` what happens around it, and
`layout.py` how it is fitted to the devices.
"""
