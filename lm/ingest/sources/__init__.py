"""Where documents come from. `names.py` turns what the user typed into a source."""
