"""A run's settings: `schema.py` has the keys, and `presets.py` reads them from files."""
