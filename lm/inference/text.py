"""Turning tokens into text as they come: whole characters only, and no part of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stop: Sequence[str], skips_space: bool = False):
        """`skips_space` is for the start of a text, where some tokenizers put one."""
        self.stopped = False
        self._stop, self._skips_space = stop, skips_space
        self._bytes = b""  # of an unfinished character
        self._held = ""

    def push(self, data: bytes, final: bool = False) -> str:
        """Takes a token's bytes, and returns the text that is now certain to be in the output."""
        if self._skips_space and data:
            data, self._skips_space = data.removeprefix(b" "), False
        data = self._bytes + data
        whole, used = codecs.utf_8_decode(data, "replace", final)
        text, self._bytes = self._held + whole, data[used:]
        found = [text.find(stop) for stop in self._stop if stop in text]
        if found:
            self.stopped = True
            return text[: min(found)]
        held = 0 if final else max((_overlap(text, stop) for stop in self._stop), default=0)
        self._held = text[len(text) - held :]
        return text[: len(text) - held]


def _overlap(text: str, stop: str) -> int:
    """The length of the longest end of `text` that begins `stop`."""
    return max((n for n in range(1, len(stop)) if text.endswith(stop[:n])), default=0)
