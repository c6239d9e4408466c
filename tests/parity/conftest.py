import pytest

from tests.helpers import as_model


@pytest.fixture(scope="session")
def gpt2():
    from lm.api.model import handle_of
    from lm.runtime.devices import local_devices

    return as_model("gpt2", handle_of("gpt2").start_engine("float32", local_devices(1)))
