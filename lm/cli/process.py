"""What a command may do to its process and a library may not: streams and exits."""

import io
import os
import re
import shlex
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

from lm.errors import UserError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(command: Callable[[], object]) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8", errors="surrogateescape")
    interrupted = threading.Event()
    try:
        with _noting_ctrl_c(interrupted):
            _explaining_errors(command)
    except BaseException as error:
        status = error.code if isinstance(error, SystemExit) else 1
        if status and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            # A normal exit would wait for the other hosts, which are waiting for this one.
            if not isinstance(error, SystemExit):
                traceback.print_exc()
                print("If another host died, the same command resumes on all.", file=sys.stderr)
            _exit_now(status)
        if interrupted.is_set() and isinstance(error, SystemExit):
            # XLA goes on with an interrupted compilation, and crashes if Python frees its devices.
            _exit_now(status)
        raise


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
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        _fail(f"{error.strerror or error}{where}")
    except Exception as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _fail(
            "Out of memory. In training, raise train.microbatches; in zeroshot, lower "
            "--batch-size; or choose a smaller model."
        )


def _fail(message: str) -> None:
    print(f"Error: {harmless(message)}", file=sys.stderr)
    sys.exit(2)


def harmless(text: str) -> str:
    """Shows control characters, which a terminal would obey, as escapes."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def show(text: str, end: str = "\n") -> None:
    """Prints a result. A pipe gets it exactly."""
    print(harmless(text) if sys.stdout.isatty() else text, end=end, flush=True)


def typed_text(argument: str) -> str:
    """An argument as UTF-8, even where the locale had Python decode it as ASCII."""
    return argument.encode("utf-8", "surrogateescape").decode("utf-8", "replace")


def command_line(name: str, *arguments: str) -> str:
    """A command for the user to paste, spelled the way that this one was started."""
    started = Path(sys.argv[0])
    if started.stem == "lm":
        words = [_shortest(str(started)), name]
    elif started.name == "__main__.py" or not started.with_name(f"{name}.py").exists():
        words = [_shortest(sys.executable), "-m", "lm", name]
    else:
        words = [_shortest(sys.executable), str(started.with_name(f"{name}.py"))]
    return shlex.join([*words, *arguments])


def _shortest(program: str) -> str:
    path = Path(program).absolute()
    if shutil.which(path.name) == str(path):
        return path.name
    return os.path.relpath(path) if path.parent.is_relative_to(Path.cwd()) else str(path)
