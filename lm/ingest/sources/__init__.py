"""Where documents come from. `lm/data/names.py` turns what the user typed into a source."""
