import pytest

import lm
from tests.serving.running import random_model, serving


@pytest.fixture(scope="package")
def loaded():
    return random_model()


@pytest.fixture(scope="package")
def model(loaded):
    """The same weights, through the code of `lm sample`."""
    return lm.Model(loaded)


@pytest.fixture(scope="package")
def served(loaded):
    with serving(loaded) as served:
        yield served
