"""`lm serve` through the `openai` package: its speed, its texts, and its answers under schemas."""

import asyncio
import json
import random
import time
from collections import Counter
from typing import Any

import lm
from bench import servers
from bench.contest import Disagreement, same_texts, spread, table
from bench.decoding import MODEL, NEW_TOKENS, PROMPTS, fetch_model
from bench.servers import RunningServer
from bench.workbench import Workbench

REQUESTS_A_CLIENT = 3
ARRIVAL_SECONDS = 3
SCHEMA_ANSWERS, SCHEMA_TOKENS = 100, 48


def _object(**properties: Any) -> dict[str, Any]:
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMAS = {
    "A label and a number": _object(
        mood={"enum": ["happy", "sad", "très fâché"]},
        stars={"type": "integer", "minimum": 1, "maximum": 5},
    ),
    "Free text": _object(name={"type": "string"}, alive={"type": "boolean"}),
    "A list of numbers": {
        "type": "array",
        "items": {"type": "number", "exclusiveMinimum": 0, "maximum": 99.5},
        "minItems": 2,
        "maxItems": 4,
    },
    "A date and a pattern": _object(
        born={"type": "string", "format": "date"},
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    ),
    "A recursive tree": _object(
        size={"type": "integer"}, child={"anyOf": [{"type": "null"}, {"$ref": "#"}]}
    ),
}


def speed(bench: Workbench, rounds: int) -> str:
    """Each client streams a request, and sends its next when that ends."""
    folder, _ = fetch_model()
    file = lm.export(MODEL, bench.folder() / "a.gguf")
    found: dict[str, list[float]] = {}
    waits, starts, compiled = [], [], 0
    for _ in range(rounds):
        job = {"model": folder, "groups": [PROMPTS], "tokens": NEW_TOKENS}
        [offline] = bench.worker("ours.decode", {}, **job).answer
        speeds = {"An offline batch": offline["tokens"] / offline["seconds"]}
        with servers.ours(bench, folder) as server:
            ready = server.programs()
            starts.append(server.seconds_to_start)
            waits.append(asyncio.run(_first_token(server)))
            speeds["lm serve"], served = asyncio.run(_busy(server, 0))
            speeds["lm serve, out of step"], _ = asyncio.run(_busy(server, NEW_TOKENS // 2))
            compiled += server.programs() - ready
        same_texts([offline["texts"]], [served])
        with servers.llama_cpp(bench, file, len(PROMPTS)) as server:
            asyncio.run(_first_token(server))
            speeds["llama.cpp's server, float32"], _ = asyncio.run(_busy(server, 0, requests=1))
        for name, value in speeds.items():
            found.setdefault(name, []).append(value)
    batch = found["An offline batch"]
    rows = [
        [name, spread(values), spread(a / b for a, b in zip(values, batch, strict=True))]
        for name, values in found.items()
    ]
    return (
        f"{table([f'{len(PROMPTS)} at once', 'Tokens a second', 'Share of the batch'], rows)}\n\n"
        f"- Seconds to the first token of the first request: {spread(waits)}\n"
        f"- Seconds to start, cold at first: {', '.join(f'{s:.0f}' for s in starts)}\n"
        f"- Programs compiled after the start: {compiled}"
    )


async def _first_token(server: RunningServer) -> float:
    async with server.client() as client:
        await client.models.list()  # The client loads its own code at its first call.
        create = client.completions.create
        started = time.perf_counter()
        stream = await create(model="", prompt=PROMPTS[0], max_tokens=2, stream=True)
        times = [time.perf_counter() async for _ in stream]
    return times[0] - started


async def _busy(
    server: RunningServer, jitter: int, requests: int = REQUESTS_A_CLIENT
) -> tuple[float, list[str]]:
    """Tokens a second while all the clients are at work, and each one's first text.

    With `jitter`, the requests' lengths differ by up to that, so their prompts come one by one.
    """
    arrivals: list[float] = []
    draw = random.Random(0)

    async def work(client: Any, prompt: str) -> tuple[float, str]:
        texts = []
        for length in [NEW_TOKENS + draw.randint(-jitter, jitter) for _ in range(requests)]:
            texts.append("")
            fields = {"prompt": prompt, "max_tokens": length, "temperature": 0}
            async for chunk in await client.completions.create(model="", stream=True, **fields):
                if text := chunk.choices[0].text:
                    arrivals.append(time.perf_counter())
                    texts[-1] += text
        return time.perf_counter(), texts[0]

    async with server.client() as client:
        await client.models.list()
        started = time.perf_counter()
        ends, texts = zip(*await asyncio.gather(*(work(client, p) for p in PROMPTS)), strict=True)
    end = min(ends) if jitter else max(ends)
    return sum(each <= end for each in arrivals) / (end - started), list(texts)


def texts(bench: Workbench, rounds: int) -> str:
    """Requests with rules of their own arrive at random. Each is also sent alone, and sampled."""
    folder, _ = fetch_model()
    counts: Counter[str] = Counter()
    with servers.ours(bench, folder) as server:
        for seed in range(rounds):
            draw = random.Random(seed)
            asked = [
                {
                    "prompt": prompt,
                    "seed": seed,
                    "max_tokens": draw.randint(16, NEW_TOKENS),
                    "temperature": draw.choice([0, 0.8, 1]),
                    "top_p": draw.choice([1, 0.9]),
                }
                for prompt in PROMPTS
            ]
            waits = [draw.uniform(0, ARRIVAL_SECONDS) for _ in asked]
            together, alone = asyncio.run(_together_and_alone(server, asked, waits))
            sampled = bench.worker("ours.generate", {}, model=folder, calls=asked).answer
            for mixed, single, text in zip(together, alone, sampled, strict=True):
                counts["Requests"] += 1
                counts["Tokens"] += mixed.usage.completion_tokens
                counts["The same as alone"] += mixed.choices[0].text == single.choices[0].text
                counts["The same as sampled"] += mixed.choices[0].text == text
    return table(list(counts), [list(counts.values())])


async def _together_and_alone(
    server: RunningServer, asked: list[dict[str, Any]], waits: list[float]
) -> tuple[list[Any], list[Any]]:
    async with server.client() as client:

        async def ask(fields: dict[str, Any], wait: float = 0) -> Any:
            await asyncio.sleep(wait)
            return await client.completions.create(model="", **fields)

        together = await asyncio.gather(*map(ask, asked, waits))
        return together, [await ask(fields) for fields in asked]


def schemas(bench: Workbench, _rounds: int) -> str:
    """The `jsonschema` package judges each answer that ended by itself."""
    import jsonschema

    async def answers(server: RunningServer, schema: Any) -> Any:
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        async with server.client() as client:
            return await client.completions.create(
                model="",
                prompt="Here is the record, as JSON:\n",
                n=SCHEMA_ANSWERS,
                max_tokens=SCHEMA_TOKENS,
                temperature=1,
                seed=0,
                extra_body={"response_format": form},
            )

    rows = []
    with servers.ours(bench, fetch_model()[0]) as server:
        for name, schema in SCHEMAS.items():
            judge = jsonschema.Draft202012Validator(
                schema, format_checker=jsonschema.FormatChecker()
            )
            choices = asyncio.run(answers(server, schema)).choices
            whole = [choice.text for choice in choices if choice.finish_reason == "stop"]
            if invalid := [text for text in whole if not judge.is_valid(json.loads(text))]:
                raise Disagreement(f"{len(invalid)} answers break their schema, as {invalid[0]}")
            rows.append([name, len(whole), len(set(whole)), len(choices) - len(whole)])
    return table(["Schema", "Valid", "Of those, distinct", "Marked as cut short"], rows)
