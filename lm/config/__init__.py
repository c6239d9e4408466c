"""A run's settings: `schema.py` and `model.py` have the keys, and `presets.py` reads them."""
