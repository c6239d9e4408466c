"""Evaluation: rows -> requests -> answers -> predictions -> scores. Start at `task.py`."""
