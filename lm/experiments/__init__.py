"""Sweeps of runs, and what their results say."""
