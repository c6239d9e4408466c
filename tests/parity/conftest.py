import pytest

import lm


@pytest.fixture(scope="session")
def gpt2():
    from lm.api.model import start_engine
    from lm.exchange.models import find_model
    from lm.runtime.devices import local_devices

    return lm.Model("gpt2", start_engine(find_model("gpt2"), "float32", local_devices(1)))
