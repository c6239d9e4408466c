import numpy as np
import pytest

from examples.scaling_ladder import fit


def test_the_fit_recovers_a_known_law():
    parameters = np.geomspace(1e5, 1e7, 5)
    assert fit(parameters, 2.5 + 40 * parameters**-0.3) == pytest.approx((2.5, 40, 0.3), rel=0.02)
