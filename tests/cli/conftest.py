import pytest


@pytest.fixture
def lm(run_here):
    """So that a test reads as its command does."""
    return run_here
