"""The decoder: arrays in, arrays out. Start reading at `decoder.py`."""
