"""Contestants that are no ready command. Each takes its job as JSON, and prints JSON last."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

Example = tuple[list[int], int]  # to fine-tune on: its ids, and where its answer starts


def serve(*functions: Callable[..., object]) -> None:
    """Calls the function that the first argument names, with the arguments in the second's file."""
    function = {function.__name__: function for function in functions}[sys.argv[1]]
    print("\n" + json.dumps(function(**json.loads(Path(sys.argv[2]).read_bytes()))), flush=True)
