"""Example formats: all that depends on what a run's rows hold.

`base.py` says what a format is. `text.py`, `answers.py`, `pairs.py` and `labels.py` are lm's own,
and `choosing.py` picks among them. A new one usually builds on `prompted.py` or `records.py`.
"""
