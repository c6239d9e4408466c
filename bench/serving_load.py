"""`lm serve` under many requests, of which a tenth are malformed, too large or abandoned."""

import http.client
import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from bench import servers
from bench.contest import Disagreement, table
from bench.decoding import PROMPTS
from bench.serving import SCHEMAS
from bench.workbench import Workbench

MODEL = "distilgpt2"
REQUESTS, STAGES, CLIENTS = 2000, 8, 16
BAD_SHARE = 0.1
BAD_BODIES = [
    b'{"prompt": "cut sho',
    b"\xff\xfe\x00",
    b'{"prompt": 7}',
    b'{"prompt": [999999]}',
    b'{"prompt": "a", "logit_bias": {"1": 1}}',
    b'{"prompt": "a", "n": 100000}',
    b'{"prompt": "%b"}' % (b"word " * 5000),
    b'{"prompt": "%b"}' % (b"word " * 1_000_000),
]
ABANDONED = "abandoned"


def load(bench: Workbench, _rounds: int) -> str:
    outcomes: Counter[str] = Counter()
    rows = []
    with servers.ours(bench, MODEL) as server, ThreadPoolExecutor(CLIENTS) as clients:
        send = partial(_send, server.url.removeprefix("http://"))
        rows.append([0, f"{server.resident_bytes() / 1e6:,.0f}"])
        for end in range(REQUESTS // STAGES, REQUESTS + 1, REQUESTS // STAGES):
            outcomes.update(clients.map(send, range(outcomes.total(), end)))
            rows.append([end, f"{server.resident_bytes() / 1e6:,.0f}"])
    listed = ", ".join(f"{count:,} x {name}" for name, count in sorted(outcomes.items()))
    if any(name.startswith(("good 4", "good 5", "bad 2", "bad 5")) for name in outcomes):
        raise Disagreement(f"Some requests got the wrong status: {listed}")
    return f"{table(['Requests so far', 'Resident MB'], rows)}\n\n- {listed}"


def _send(address: str, number: int) -> str:
    draw = random.Random(number)
    fields: dict[str, Any] = {"prompt": f"{number}. {draw.choice(PROMPTS)}", "seed": number}
    fields |= {"max_tokens": draw.randint(1, 6), "stream": draw.random() < 0.5}
    fields |= draw.choice([{}, {"temperature": 0}, {"logprobs": 5, "echo": True}, _schema(number)])
    is_bad = draw.random() < BAD_SHARE
    leaves = is_bad and draw.random() < 0.4
    if leaves:
        fields["max_tokens"] = 1000
    body = draw.choice(BAD_BODIES) if is_bad and not leaves else json.dumps(fields).encode()

    connection = http.client.HTTPConnection(address, timeout=300)
    try:
        if leaves and draw.random() < 0.3:  # in the middle of its body
            connection.request("POST", "/v1/completions", body[:9], {"Content-Length": "999"})
            return ABANDONED
        connection.request("POST", "/v1/completions", body)
        if leaves and not fields["stream"]:
            return ABANDONED
        with connection.getresponse() as response:
            text = response.readline() if leaves else response.read()
            status = 500 if b"server_error" in text else response.status
        return ABANDONED if leaves and status == 200 else f"{'bad' if is_bad else 'good'} {status}"
    finally:
        connection.close()


def _schema(number: int) -> dict[str, Any]:
    """Each is new to the server."""
    schema = {**list(SCHEMAS.values())[number % len(SCHEMAS)], "title": str(number)}
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
