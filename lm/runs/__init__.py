"""Run folders: their settings, metrics and checkpoints. Start at `folder.py`."""
