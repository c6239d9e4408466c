import json
import threading
from http.client import IncompleteRead
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.errors import UserError
from lm.inference import decoding, scheduler
from lm.inference.loaded import LoadedModel
from lm.serving import bodies, limits
from lm.serving.listening import listen
from lm.serving.replies import ReplyFormat
from tests.helpers import MODERN, make_engine
from tests.serving.running import serving, wait_until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SMALL = {"prompt": "a", "max_tokens": 1}
GOOD = {TEXT: SMALL, CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}}


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (TEXT, {"frequency_penalty": 0.5}, "frequency_penalty"),
        (CHAT, {"presence_penalty": -1}, "presence_penalty"),
        (CHAT, {"logit_bias": {"5": 1}}, "logit_bias"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"echo": True}, "echo"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 3}, "best_of"),
        (TEXT, {"temprature": 1}, "temprature"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"temperature": "1"}, "temperature"),
        (TEXT, {"top_p": 1.5}, "top_p"),
        (TEXT, {"seed": -1}, "seed"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
        (TEXT, {"max_tokens": limits.MAX_TOKENS + 1}, "max_tokens"),
        (CHAT, {"max_completion_tokens": 5}, "max_completion_tokens"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (TEXT, {"n": limits.CHOICES + 1}, "n is 129"),
        (TEXT, {"n": 2, "prompt": ["a"] * 65}, "130 choices"),
        (CHAT, {"n": 17, "max_tokens": 8192}, "139,264 tokens"),
        (TEXT, {f"x{n}": 1 for n in range(100)} | {"top_k": 1}, "implement x0"),
        (CHAT, {"messages": None, "prompt": "a"}, "prompt here. Did you mean messages?"),
        (TEXT, {"stop": [""]}, "stop"),
        (TEXT, {"stop": ["a"] * 17}, "stop"),
        (TEXT, {"prompt": None}, "prompt is missing"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [1, True]}, "prompt"),
        (TEXT, {"prompt": [1, 257]}, "0 to 256"),
        (TEXT, {"prompt": "a" * 129}, "129 tokens, and the context holds 128"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "bot", "content": ""}]}, "messages.0.role"),
        (CHAT, {"messages": [{"role": "user", "content": "", "name": "x"}]}, "messages.0.name"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "type text"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (CHAT, with_schema({"const": "a" * 40_000}), "32,768"),
        (CHAT, with_schema({"type": "integer"}) | {"stop": "1"}, "stop string"),
        ("/detokenize", {"tokens": [-1]}, "0 to 256"),
        ("/tokenize", {"prompt": "".join(map(chr, range(0xF0000, 0x110000)))}, "private"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(served, path, fields, named):
    status, answer = served.send(path, GOOD.get(path, {}) | fields)
    assert status == 400 and named in answer["error"]["message"]
    assert answer["error"].keys() == {"message", "type", "param", "code"}


def test_a_field_that_changes_nothing_is_taken(served):
    idle = {"frequency_penalty": 0, "logit_bias": {}, "tools": [], "tool_choice": "auto"}
    assert served.send(CHAT, GOOD[CHAT] | idle | {"user": "me", "audio": None, "n": None})[0] == 200


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (TEXT, b"{", 400),
        (TEXT, b"[]", 400),
        (TEXT, b'{"prompt": "\xff"}', 400),
        (TEXT, b'{"prompt": "\\ud800"}', 400),
        (TEXT, b'{"prompt": "a", "temperature": NaN}', 400),
        (TEXT, b'{"prompt": "a", "temperature": 1e999}', 400),
        (TEXT, b"[" * 100_000, 400),
        (TEXT, b" " * (limits.BODY_BYTES + 1), 413),
        (TEXT, [b" " * limits.BODY_BYTES, b" "], 413),  # in chunks, with no length
        (TEXT, b'{"prompt": "a", "model": "gpt-4"}', 404),
        ("/v1/embeddings", b"{}", 404),
        (TEXT, None, 405),
    ],
    ids=range(12),
)
def test_a_bad_body_or_path_gets_an_error_in_openais_shape(served, path, body, status):
    found, answer = served.send(path, iter(body) if isinstance(body, list) else body)
    assert (found, answer["error"]["type"]) == (status, "invalid_request_error")


_leaves = st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.text(max_size=3)
_values = st.recursive(
    _leaves | st.sampled_from([10**400, "user", "text", "json_object"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "role", "content", "text"]), inner)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize(("path", "kind"), [(TEXT, bodies.CompletionBody), (CHAT, bodies.ChatBody)])
@given(data=st.data())
def test_no_value_of_a_field_is_a_server_error(served, path, kind, data):
    names = [field.alias or name for name, field in kind.model_fields.items()]
    fields = data.draw(st.dictionaries(st.sampled_from(names), _values, min_size=1, max_size=2))
    status, answer = served.send(path, GOOD[path] | fields)
    assert status in (200, 400, 404) and "server_error" not in str(answer)  # A stream's is 200.


def test_a_body_that_never_ends_is_given_up(served, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.01)
    assert served.send(TEXT, b"{", {"Content-Length": "9"})[0] == 408


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234", "Origin": "http://localhost:1234"}, 200),  # through a tunnel
        ({"Host": "[::1]:80"}, 200),
        ({"Host": "other.example:80", "Origin": "http://other.example:80"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "other.example@localhost"}, 403),
        ({"Host": "[:"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),  # another program's page
        ({"Origin": "null"}, 403),
    ],
)
def test_another_sites_page_is_refused(served, headers, status):
    assert served.send(TEXT, SMALL, headers)[0] == status
    assert served.send("/", None, headers)[0] == status


def test_a_key_guards_all_but_the_page(loaded):
    with serving(loaded, key="s3cret", is_local=False) as served:
        for path in ("/v1/models", "/tokenizer_info", TEXT, "/nowhere"):
            for wrong in ("", "Bearer s3cre", "Basic s3cret", "Bearer é"):
                status, answer = served.send(path, None, {"Authorization": wrong})
                assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
        right = {"Authorization": "Bearer s3cret", "Host": "box.example"}
        assert served.send(TEXT, SMALL, right)[0] == 200
        assert served.send(TEXT, SMALL, right | {"Origin": "http://other.example"})[0] == 403
        status, page = served.send("/")
        assert status == 200 and "toy" not in page and "s3cret" not in page


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1", "box.example"])
def test_no_other_address_is_opened_without_a_key(host, monkeypatch, run_here):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it was opened"))
    monkeypatch.setenv("LM_API_KEY", "")
    status, _, errors = run_here("serve", "missing", "--host", host)
    assert status == 2 and "--api-key" in errors
    status, _, errors = run_here("serve", "missing", "--host", host, "--api-key", "")
    assert status == 2 and "An API key is" in errors


def test_a_port_in_use_is_named(served):
    with pytest.raises(UserError, match=f"Port {served.port} is in use"):
        listen("localhost", served.port, None)


@pytest.fixture
def gate(monkeypatch):
    """Steps wait at it, and it counts their rows."""
    opened, step = threading.Event(), decoding.step
    opened.rows = []

    def waiting(pool, jobs, streams):
        opened.rows.append(len(jobs))
        opened.wait()
        step(pool, jobs, streams)

    monkeypatch.setattr(decoding, "step", waiting)
    yield opened
    opened.set()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_and_a_client_that_leaves_frees_its_place(served, gate, stream):
    long = {"prompt": "a", "n": limits.CHOICES, "max_tokens": 1000, "stream": stream}
    clients = [served.connect() for _ in range(limits.QUEUED_CHOICES // limits.CHOICES)]
    for client in clients:
        client.request("POST", TEXT, json.dumps(long))
        wait_until(lambda: gate.rows)
    wait_until(lambda: not served.service.worker._commands.empty())
    status, answer = served.send(TEXT, SMALL)
    assert (status, answer["error"]["code"]) == (429, "queue_full")

    for client in clients:
        client.close()
    wait_until(lambda: served.service.worker._commands.qsize() == 3)  # a request, and two leavings
    gate.set()
    assert served.send(TEXT, SMALL)[0] == 200
    assert gate.rows == [16, 1]


def test_a_client_that_stops_reading_loses_its_place(served, monkeypatch):
    monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.05)
    monkeypatch.setattr(limits, "QUEUED_CHOICES", 16)
    monkeypatch.setattr(ReplyFormat, "chunk", lambda *_, **__: {"text": "x" * 10**7})
    client = served.connect()
    client.request("POST", TEXT, json.dumps(SMALL | {"n": 16, "stream": True}))
    response = client.getresponse()
    wait_until(lambda: served.send(TEXT, SMALL)[0] == 200)
    with pytest.raises((IncompleteRead, ConnectionError)):
        response.read()
    client.close()


def test_a_request_that_the_cache_cannot_hold_is_refused():
    model = LoadedModel("toy", make_engine(MODERN.model_copy(update={"context": 1000})))
    with serving(model, slots=128) as served:
        status, answer = served.send(TEXT, {"prompt": "a" * 100, "max_tokens": 30})
    assert status == 400 and "129 tokens, and the KV cache holds 128" in answer["error"]["message"]


def test_a_failed_step_fails_its_requests_alone_and_logs_no_prompt(served, monkeypatch, capsys):
    expected = served.send(TEXT, SMALL | {"seed": 0})[1]["choices"]

    def failing(pool, jobs, streams):
        pool.layers[0].keys.delete()
        raise RuntimeError(bytes(jobs[0].state.request.prompt).decode())

    with monkeypatch.context() as patch:
        patch.setattr(decoding, "step", failing)
        status, answer = served.send(TEXT, {"prompt": "my diary"})
        assert (status, answer["error"]["type"]) == (500, "server_error")
        assert "server_error" in served.send(TEXT, {"prompt": "my diary", "stream": True})[1]
    assert served.send(TEXT, SMALL | {"seed": 0})[1]["choices"] == expected
    logged = "".join(capsys.readouterr())
    assert "RuntimeError" in logged and "diary" not in logged


def test_the_server_outlives_a_panic_and_a_cache_that_cannot_be_made_again(served, monkeypatch):
    class Panic(BaseException):
        pass

    with monkeypatch.context() as patch:
        patch.setattr(decoding, "step", Mock(side_effect=Panic))
        patch.setattr(scheduler, "Pool", Mock(side_effect=MemoryError))
        for cause in ("Panic", "MemoryError"):
            status, answer = served.send(TEXT, SMALL)
            assert status == 500 and cause in answer["error"]["message"]
    assert served.send(TEXT, SMALL)[0] == 200
