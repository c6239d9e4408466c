"""Searching what lm wrote."""

import base64
import re
from pathlib import Path


def files_holding(words, *folders):
    """By their names or their content, that of the figures inside a page included."""
    found = []
    for path in (path for folder in folders for path in Path(folder).rglob("*") if path.is_file()):
        content = path.read_bytes()
        figures = map(base64.b64decode, re.findall(rb"svg\+xml;base64,([\w+/=]+)", content))
        everything = b"".join([bytes(path), content, *figures])
        found += [path for word in words if word.encode() in everything]
    return found
