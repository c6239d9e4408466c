import os
import signal
import subprocess
import sys

import jax
import openai
import pytest

import lm
from lm.inference.loaded import LoadedModel
from tests.helpers import ROOT, TRANSLATOR, make_engine
from tests.serving.running import client_of, random_model, serving

pytestmark = pytest.mark.slow


def test_the_command_serves_with_a_key_and_lets_a_request_end_after_sigterm(trained_run):
    env = os.environ | {"LM_API_KEY": "s3cret", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "lm", "serve", trained_run, "--port", "0", "--batch-size", "1"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as server:
        try:
            url = server.stdout.readline().removeprefix("Listening on ").strip()
            assert url.startswith("http://127.0.0.1:"), server.stderr.read()
            with pytest.raises(openai.AuthenticationError):
                client_of(url, "wr0ng").models.list()
            fields = {"prompt": "my diary", "max_tokens": 500, "temperature": 0}
            create = client_of(url, "s3cret").completions.create
            stream = create(model=str(trained_run), stream=True, **fields)
            text = next(stream).choices[0].text
            server.send_signal(signal.SIGTERM)
            text += "".join(chunk.choices[0].text for chunk in stream)
            output = "".join(server.communicate(timeout=60))
        finally:
            server.kill()
    assert len(text) == 500 and text == lm.load(trained_run).generate(**fields)
    assert server.returncode == 0 and "Stopping" in output
    assert not any(secret in output for secret in ("diary", "s3cret", "wr0ng"))


@pytest.mark.parametrize("kind", ["causal", "translator"])
def test_nothing_compiles_once_it_is_warm(kind, caplog):
    jax.clear_caches()
    model = random_model() if kind == "causal" else LoadedModel("toy", make_engine(TRANSLATOR))
    rules = [
        {"temperature": 0},
        {"temperature": 1, "top_k": 99, "top_p": 0.5, "repetition_penalty": 1.2, "logprobs": 3},
        {"temperature": 0, "response_format": {"type": "json_object"}},
        {"echo": kind == "causal", "logprobs": 1},
    ]
    with serving(model, rows=6) as served, jax.log_compiles():
        served.service.warm_up()
        assert any("Compiling" in record.message for record in caplog.records)
        caplog.clear()
        for length in (1, 2, 11, 30, 63):
            for n in (1, 2, 7):
                for each in rules:
                    fields = {"prompt": "a" * length, "n": n, "max_tokens": 3, **each}
                    assert served.send("/v1/completions", fields)[0] == 200
    assert not [record.message for record in caplog.records if "Compiling" in record.message]
