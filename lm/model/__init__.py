"""The Transformer: arrays in, arrays out. Start reading at `decoder.py`, then `attention.py`."""
