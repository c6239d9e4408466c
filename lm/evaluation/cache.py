"""Answers kept on disk as they arrive, so that an interrupted evaluation loses none.

An answer is filed under a hash of the whole request, of the model, and of the code that gave it.
The code's is of all lm's source, so that no one has to remember what can change an answer.
"""

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path

import jax

from lm.files import check_lock, digest
from lm.inference.engine import Engine
from lm.inference.requests import Generation, GenerationRequest, Score, ScoreRequest

FORMAT_VERSION = 1
SOURCE = Path(__file__).parents[1]
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "tiktoken", "tokenizers")
_JAX_SETTINGS = ("default_matmul_precision", "default_prng_impl", "threefry_partitionable")

AnyRequest = GenerationRequest | ScoreRequest
Response = Generation | Score


@cache
def code_fingerprint() -> str:
    files = sorted(SOURCE.rglob("*.py"))
    source = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    settings = [str(getattr(jax.config, f"jax_{name}")) for name in _JAX_SETTINGS]
    return digest([source, list(map(version, _LIBRARIES)), settings])[:16]


def answerer(engine: Engine) -> str:
    """A hash of all but the request that decides an answer."""
    tokenizer = engine.tokenizer
    # A model's fingerprint leaves out default settings, and what does not decide a text's ids.
    rest = [engine.config.model_dump(), tokenizer.end_of_text, repr(tokenizer.metadata)]
    return digest([code_fingerprint(), engine.fingerprint, rest])


def _checksum(key: str, answer: object) -> str:
    return digest([key, answer])[:8]


class ResponseCache:
    """With no path, it remembers nothing."""

    def __init__(self, path: Path | None, answerer: str = ""):
        self._path = path
        self._answerer = answerer
        self._answers: dict[str, Response] = {}
        if path is None or not path.exists():
            return
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # A kill may have cut a line short.
                entry = json.loads(line)
                if entry["check"] == _checksum(entry["request"], entry["answer"]):
                    kind = Generation if "text" in entry["answer"] else Score
                    self._answers[entry["request"]] = kind(**entry["answer"])

    def find(self, request: AnyRequest) -> Response | None:
        return self._answers.get(self._key(request)) if self._answers else None

    def record(self, request: AnyRequest, answer: Response) -> None:
        if self._path is None:
            return
        check_lock(self._path)
        key = self._key(request)
        values = vars(answer)
        entry = {"format_version": FORMAT_VERSION, "request": key, "answer": values}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            # The newline comes first, so that a line cut short does not take this one with it.
            file.write("\n" + json.dumps(entry | {"check": _checksum(key, values)}))

    def _key(self, request: AnyRequest) -> str:
        # `asdict` would copy a long prompt token by token.
        fields = vars(request) if isinstance(request, ScoreRequest) else asdict(request)
        return digest([self._answerer, fields])[:32]
