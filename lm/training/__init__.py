"""Training. Read `loop.py`, `step.py` and `optimizer.py`; the folders serve those three."""
