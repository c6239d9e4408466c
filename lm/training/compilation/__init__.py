"""Compiling the step ahead of time, for attached devices or for hardware yet to be rented."""
