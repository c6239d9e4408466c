import sys

import pytest

from lm import cli
from lm.runtime import allocator


@pytest.fixture
def lm(monkeypatch, capsys):
    """Runs a command in this process, and returns its status and output."""
    monkeypatch.setattr(
        allocator.platform, "libc_ver", lambda: ("", "")
    )  # Spare pytest's allocator.

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["lm", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, *capsys.readouterr()

    return run
