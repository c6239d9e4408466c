"""Which Python `make` takes, and which versions of JAX and Flax pip may put together."""

import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT, write

# It answers what `make` asks of a Python, and leaves a copy of itself in an environment.
STAND_IN = """#!/bin/sh
case "$*" in
  "-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  *ensurepip*print*) {has_ensurepip} && echo {version} ;;
  *ensurepip*exit*) {has_ensurepip} && {is_new_enough} ;;
  *print*) echo {version} ;;
esac
"""


def python(path, version, has_ensurepip=True):
    answers = {"has_ensurepip": has_ensurepip, "is_new_enough": version != "3.10"}
    answers = {name: str(value).lower() for name, value in answers.items()}
    write(path, STAND_IN.format(version=version, **answers)).chmod(0o755)


def make(*arguments):
    """The version in .venv afterwards, and any error. PATH has two folders, and no real Python."""
    if not Path("tools").exists():
        Path("tools").mkdir()
        for name in ("cp", "echo", "mkdir", "touch"):
            Path("tools", name).symlink_to(shutil.which(name))
    path = ":".join(str(Path(name).absolute()) for name in ("shims", "my bin", "tools"))
    command = [shutil.which("make"), "--file", ROOT / "Makefile", ".venv/.pip", *arguments]
    done = subprocess.run(command, env={"PATH": path}, capture_output=True, text=True)
    made = Path(".venv/bin/python")
    version = re.search(r"echo (\S+)", made.read_text())[1] if made.exists() else None
    return version, done.stderr if done.returncode else None


def test_the_newest_supported_python_that_runs_is_taken():
    for name in ("python3.14", "python3.12"):
        write(f"shims/{name}", "#!/bin/sh\necho 'pyenv: not found' >&2\nexit 127\n").chmod(0o755)
    python("shims/python3", "3.11")
    python("my bin/python3.99", "3.99")
    python("my bin/python3.13", "3.13", has_ensurepip=False)
    python("my bin/python3.12", "3.12")
    assert make() == ("3.12", None)


@pytest.mark.parametrize("version", ["3.11", "3.13"])
def test_python3_counts_by_its_version(version):
    python("shims/python3.11", "3.11", has_ensurepip=version != "3.11")
    python("my bin/python3", version)
    assert make() == (version, None)


@pytest.mark.parametrize("arguments", [[], ["PYTHON=python3"], ["PYTHON=python3.12"], ["PYTHON=x"]])
def test_with_no_python_that_will_do_the_message_says_what_to_install(arguments):
    python("my bin/python3", "3.10")
    python("my bin/python3.12", "3.12", has_ensurepip=False)
    version, error = make(*arguments)
    assert version is None and "lm needs Python 3.11 or later" in error and "python3-venv" in error


def test_a_named_python_is_taken_and_its_environment_is_kept():
    python("my bin/python3.11", "3.11")
    python("my bin/python3.13", "3.13")
    older = f"PYTHON={shlex.quote(str(Path('my bin/python3.11').absolute()))}"
    assert make(older) == ("3.11", None)
    Path(".venv/.pip").unlink()  # as if the user had made it
    assert make() == make(older) == ("3.11", None)
    version, error = make("PYTHON=python3.13")
    assert version == "3.11" and "was made with another Python" in error


def test_the_workflow_runs_every_python_that_make_may_take():
    supported = re.search(r"SUPPORTED_PYTHONS := (.*)", (ROOT / "Makefile").read_text())[1]
    matrix = re.search(r"python: \[(.*)\]", (ROOT / ".github/workflows/ci.yml").read_text())[1]
    assert supported.split() == re.findall(r"[\d.]+", matrix)[::-1]


def admits(lines, python_version, **versions):
    requirements = [Requirement(line) for line in lines]
    return all(
        each.specifier.contains(versions[each.name])
        for each in requirements
        if each.name in versions
        if not each.marker or each.marker.evaluate({"python_version": python_version})
    )


JAXES = ("0.10.2", "0.11.0", "0.11.1", "0.11.2", "0.12.0", "0.12.1", "0.12.2")
FLAXES = ("0.12.8", "0.12.9", "0.12.10", "0.12.12")
# `flax.nnx` was imported with each. It fails for 0.12.1 with 0.12.8, and for 0.12.2 with 0.12.12.
WORKING = {("0.10.2", "0.12.8"), *((jax, "0.12.12") for jax in JAXES[2:-1])}


@pytest.mark.parametrize("python_version", ["3.11", "3.12", "3.14"])
def test_only_pairs_of_jax_and_flax_that_work_are_admitted(python_version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = re.findall(r"^[^#\n]+", (ROOT / "constraints.txt").read_text(), re.M)
    is_old = python_version == "3.11"  # for which later releases of Flax are not published
    pairs = [(jax, flax) for jax in JAXES for flax in (FLAXES[:1] if is_old else FLAXES)]

    def admitted(lines):
        return {(j, f) for j, f in pairs if admits(lines, python_version, jax=j, flax=f)}

    assert admitted(project["dependencies"]) == {p for p in WORKING if (p[0] == "0.10.2") == is_old}
    [pinned] = admitted(pins)
    assert pinned in admitted(project["dependencies"])
