"""A run's settings: `schema.py` has every key, and `presets.py` reads them from TOML."""
