import threading
import time
from types import SimpleNamespace

import pytest

from lm.network import retries
from tests.network.stand_in import StandIn


@pytest.fixture
def remote(monkeypatch, tmp_path):
    """The hub, for this process and those that it starts. In this one, no retry takes time."""
    import datasets
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {"ENDPOINT": server.url, "HOME": tmp_path / "hf", "HUB_OFFLINE": 0}
        environment |= {"HUB_DISABLE_TELEMETRY": 1, "HUB_DISABLE_IMPLICIT_TOKEN": 1}
        environment["HUB_CACHE"] = constants.HF_HUB_CACHE
        for name, value in environment.items():
            monkeypatch.setenv(f"HF_{name}", str(value))
        files = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.url)
        files = server.url + "/datasets/{repo_id}/resolve/{revision}/{path}"
        monkeypatch.setattr(datasets.config, "HUB_DATASETS_URL", files)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf" / "datasets")
        clock = SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        for module in (retries, _http, datasets.utils.file_utils):
            monkeypatch.setattr(module, "time", clock)
        yield server
        server.shutdown()
