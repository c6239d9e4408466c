"""Answers kept on disk as they arrive, so that an interrupted evaluation loses none.

An answer is filed under the model's fingerprint and a hash of the whole request. Other weights,
data or protocol make another key, so nothing stale can be found.
"""

import json
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from lm.files import digest
from lm.inference.requests import Generation, GenerationRequest, Score, ScoreRequest

FORMAT_VERSION = 1  # Part of each key: raise it if a saved answer would no longer be right.

AnyRequest = GenerationRequest | ScoreRequest
Response = Generation | Score


class ResponseCache:
    """With no path, it remembers nothing."""

    def __init__(self, path: Path | None):
        self._path = path
        self._answers: dict[str, Response] = {}
        if path is None or not path.exists():
            return
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):  # A kill may have cut a line short.
                entry = json.loads(line)
                if entry["check"] == digest([entry["request"], entry["answer"]])[:8]:
                    kind = Generation if "text" in entry["answer"] else Score
                    self._answers[entry["request"]] = kind(**entry["answer"])

    def find(self, request: AnyRequest) -> Response | None:
        return self._answers.get(_key(request)) if self._answers else None

    def record(self, request: AnyRequest, answer: Response) -> None:
        if self._path is None:
            return
        key, values = _key(request), vars(answer)
        entry = {"format_version": FORMAT_VERSION, "request": key, "answer": values}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a", encoding="utf-8") as file:
            # The newline comes first, so that a line cut short does not take this one with it.
            file.write("\n" + json.dumps(entry | {"check": digest([key, values])[:8]}))


def _key(request: AnyRequest) -> str:
    return digest([FORMAT_VERSION, _chosen(request)])[:32]


def _chosen(value: Any) -> object:
    """Defaults are left out, so that a new option does not orphan the answers on disk."""
    if not is_dataclass(value):
        return value
    given = ((field, getattr(value, field.name)) for field in fields(value))
    return {field.name: _chosen(v) for field, v in given if v != field.default}
