"""File formats: from bytes to text, or to rows. `tables.py` lists the formats of rows."""
