"""Contestants that have no command of their own. Each reads a JSON job, and prints JSON last."""

import json
import sys
from collections.abc import Callable
from pathlib import Path

Example = tuple[list[int], int]  # an example's ids, and the place at which its answer starts
UNSCORED = -100  # the label that PyTorch's cross-entropy ignores


def serve(*functions: Callable[..., object]) -> None:
    """Runs a command line of the form FUNCTION JOB_FILE, where the file has keyword arguments."""
    name, job_file = sys.argv[1:]
    by_name = {function.__name__: function for function in functions}
    result = by_name[name](**json.loads(Path(job_file).read_bytes()))
    print("\n" + json.dumps(result), flush=True)
