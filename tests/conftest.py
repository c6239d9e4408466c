import gc
import http.server
import logging
import os
import signal
import socket
import sys
import threading
from functools import partial
from pathlib import Path

import jax
import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from tests import helpers

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", os.environ.get("LM_TEST_PLATFORM", "cpu"))
jax.devices()  # Started now, so that a first test with devices=1 cannot leave the rest only one.

# A shell's background job ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="Only libtpu may be missing.")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = [report.longrepr[2] for report in reporter.stats.get("skipped", [])]
    if session.config.getoption("--fail-on-skip") and set(skipped) - {
        f"Skipped: {helpers.NO_LIBTPU}"
    }:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """One for all of pytest's workers."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory, shared_folder):
    os.environ["LM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
    # Many tests, and the processes that they start, compile the same few programs.
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(shared_folder / "compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.05"
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(autouse=True)
def isolated(request, monkeypatch, tmp_path, tmp_path_factory):
    """Each test has an empty folder and cache, and only the parity tests may reach the hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LM_CACHE", str(tmp_path_factory.mktemp("cache")))
    logging.getLogger("lm").setLevel(logging.INFO)
    if "parity" not in request.node.path.parent.name:
        from huggingface_hub import constants

        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "no-hub-cache"))


@pytest.fixture(autouse=True)
def few_compiled_programs(request):
    """Each kernel that JAX keeps has memory maps of its own, and Linux allows a process 65,530."""
    yield
    maps = Path("/proc/self/maps")
    is_slow = request.node.get_closest_marker("slow")
    if is_slow and maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("LM_TEST_DATA"):
        pytest.skip("LM_TEST_DATA is not set to the folder of corpora and benchmark sets")
    return helpers.ROOT / os.environ["LM_TEST_DATA"]


@pytest.fixture(scope="session")
def trained_run(shared_folder, session_cache):
    """A byte-level run that has learned a little. Tests must not change it."""
    import lm

    run = shared_folder / "trained" / "mine"
    overrides = helpers.QUICK | {"train.steps": 40, "model.context": 64, "checkpoint.every": 20}
    with FileLock(shared_folder / "trained.lock"):
        if not run.exists():
            corpus = helpers.write(run.with_name("corpus.txt"), helpers.prose(3000))
            lm.train(data=corpus, out=run, overrides=overrides, devices=1)
    return run


@pytest.fixture(scope="session")
def translator(shared_folder, session_cache):
    """A run that has learned `helpers.write_pairs`' languages. Tests must not change it."""
    import lm

    run = shared_folder / "translator" / "toy"
    with FileLock(shared_folder / "translator.lock"):
        if not run.exists():
            pairs = helpers.write_pairs(600, run.with_name("train"))
            overrides = helpers.QUICK_PAIRS | {"data.pairs": pairs}
            overrides |= {"model.width": 32, "train.batch_size": 8, "data.tokenizer": "bpe:300"}
            overrides |= {"model.heads": 4, "model.encoder_layers": 2, "train.steps": 600}
            held_out = {"val.fr": "dort été un un chat", "val.en": "CAT A A SUN NAPS"}
            paths = [helpers.write(run.with_name(name), text) for name, text in held_out.items()]
            overrides["data.val_pairs"] = list(map(str, paths))  # so that all others are learned
            lm.train("translator", out=run, overrides=overrides, devices=1)
    return run


@pytest.fixture(scope="session")
def classifier(shared_folder, session_cache):
    """A BERT that has learned `helpers.reviews`. Its base is beside it. Change neither."""
    import lm

    run, base = (shared_folder / "classifier" / name for name in ("moods", "base"))
    with FileLock(shared_folder / "classifier.lock"):
        if not run.exists():
            corpus = helpers.write(run.with_name("corpus.txt"), helpers.prose(3000))
            overrides = helpers.QUICK | {"model.context": 32, "optimizer.warmup_steps": 1}
            lm.train("bert-small", data=corpus, out=base, overrides=overrides, devices=1)
            helpers.train_classifier(base, run, train__steps=120)
    return run


@pytest.fixture
def run_here(monkeypatch, capsys):
    """A command in this process, with its status and output."""
    from lm import cli
    from lm.runtime import allocator

    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("", ""))  # Spare pytest's.

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lm", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("needs an NVIDIA GPU: make test-gpu")


@pytest.fixture
def on_a_cpu(monkeypatch):
    """Splash is interpreted, and cuDNN's arguments go to JAX's own version of it."""
    from jax.experimental.pallas.ops.tpu import splash_attention

    attention, make = jax.nn.dot_product_attention, splash_attention.make_splash_mha_single_device
    monkeypatch.setattr(
        jax.nn,
        "dot_product_attention",
        lambda *a, **o: attention(*a, **o | {"implementation": "xla"}),
    )
    monkeypatch.setattr(
        splash_attention, "make_splash_mha_single_device", partial(make, interpret=True)
    )


@pytest.fixture
def server():
    """A web server on loopback. `pages[path] = (status, headers, body)`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = self.server.pages.get(self.path, (404, {}, b""))
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.pages, running.url = {}, f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def dead_hub(monkeypatch):
    """The hub's address is a port of ours on which nothing listens."""
    from huggingface_hub import constants

    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        yield
