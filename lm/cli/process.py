"""What a command may do to its process and a library may not: streams and exits."""

import io
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

from lm.errors import UserError, escape

# What a collective raises when the host at its other end has gone.
_LOST_PEER = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|[Cc]oordination service")
_plain_warning = warnings.formatwarning


def run(command: Callable[[], object]) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    warnings.formatwarning = _format_warning
    interrupted = threading.Event()
    try:
        with _noting_ctrl_c(interrupted):
            _explaining_errors(command)
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else 1
        if status and _has_peers():
            # A normal exit would wait for the other hosts, which are waiting for this one.
            if not isinstance(error, SystemExit):
                _show_crash(type(error), error, error.__traceback__)
                print("If another host died, the same command resumes on all.", file=sys.stderr)
            if not interrupted.is_set():
                time.sleep(1)  # JAX aborts them once host 0 is gone, so let them speak first.
            _exit_now(status)
        if interrupted.is_set() and isinstance(error, SystemExit):
            # XLA goes on with an interrupted compilation, and crashes if Python frees its devices.
            _exit_now(status)
        sys.excepthook = _show_crash
        raise


def _show_crash(kind: type[BaseException], error: BaseException, at: TracebackType | None) -> None:
    """A library's error may quote a file's name or its text."""
    print(escape("".join(traceback.format_exception(kind, error, at))), end="", file=sys.stderr)


def _format_warning(*parts: Any, **named: Any) -> str:
    return escape(_plain_warning(*parts, **named))


def _has_peers() -> bool:
    return "jax" in sys.modules and bool(sys.modules["jax"].distributed.is_initialized())


@contextmanager
def _noting_ctrl_c(interrupted: threading.Event) -> Iterator[None]:
    def note(number: int, frame: FrameType | None) -> None:
        interrupted.set()
        signal.default_int_handler(number, frame)

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _exit_now(status: object) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # Ctrl-C also ends whatever reads a pipe.
            stream.flush()
    os._exit(status if isinstance(status, int) else 1)


def _explaining_errors(command: Callable[[], object]) -> None:
    try:
        command()
        return
    except UserError as error:
        message = str(error)
    except OSError as error:
        message = error.strerror or str(error)
        if error.filename:
            message += f": {error.filename}"
    except Exception as error:
        if _has_peers() and _LOST_PEER.search(str(error)):
            lost = "Lost contact with another host. See its output; the same command resumes."
            print(f"Error: {lost}", file=sys.stderr)
            sys.exit(1)
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        message = (
            "Out of memory. In training, raise train.microbatches; in zeroshot, lower "
            "--batch-size; or choose a smaller model."
        )
    from lm.config.addresses import redact  # It loads pydantic, which --help does without.

    print(f"Error: {escape(redact(message))}", file=sys.stderr)
    sys.exit(2)


def show(text: str, end: str = "\n", *, exact: bool = False) -> None:
    """Prints a result. With `exact`, for text or labels, a pipe gets control characters too."""
    print(text if exact and not sys.stdout.isatty() else escape(text), end=end, flush=True)


def typed_text(argument: str) -> str:
    """An argument as UTF-8, even where the locale had Python decode it as ASCII."""
    return argument.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def command_line(name: str, *arguments: str) -> str:
    """A command for the user to paste, spelled the way that this one was started."""
    from lm.registry import plugin_options

    started = Path(sys.argv[0])
    if started.stem == "lm":
        words = [_shortest(str(started)), name]
    elif started.name == "__main__.py" or not started.with_name(f"{name}.py").exists():
        words = [_shortest(sys.executable), "-m", "lm", name]
    else:
        words = [_shortest(sys.executable), str(started.with_name(f"{name}.py"))]
    return " ".join(map(_quoted, [*words, *arguments, *plugin_options()]))


def path_argument(path: Path) -> str:
    """For `command_line`, spelled so that it is not taken for an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def _quoted(word: str) -> str:
    """A control character is spelled out, in a way that bash and zsh read back."""
    if escape(word) == word:
        return shlex.quote(word)
    spelled = "".join(
        f"\\x{byte:02x}" if byte in b"'\\" or not 32 <= byte < 127 else chr(byte)
        for byte in os.fsencode(word)
    )
    return f"$'{spelled}'"


def _shortest(program: str) -> str:
    path = Path(program).absolute()
    if shutil.which(path.name) == str(path):
        return path.name
    return os.path.relpath(path) if path.parent.is_relative_to(Path.cwd()) else str(path)
