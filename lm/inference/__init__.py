"""One engine for sampling and scoring. Start reading at `engine.py`."""
