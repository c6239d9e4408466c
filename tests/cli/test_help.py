"""The first screens: what `--help` says."""

import re
import shlex
import subprocess
import sys

import pytest

from lm.cli import COMMANDS
from lm.config.presets import presets
from tests.helpers import ROOT, write


def section(screen, heading):
    return screen.split(f"\n{heading}:\n")[1].split("\n\n")[0]


def unwrapped(text):
    """Lines may break at a hyphen too, so spaces cannot be compared."""
    return "".join(text.split())


@pytest.mark.parametrize("columns", [60, 80])
def test_the_commands_are_listed_whole_with_the_main_path_first(lm, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    status, out, _ = lm("--help")
    listed = section(out, "Commands")
    assert status == 0 and "..." not in listed
    assert re.findall(r"^  (\w+)", listed, re.M)[:3] == ["train", "sample", "zeroshot"]
    for command in COMMANDS.values():
        assert unwrapped(command.__doc__.split(".")[0]) + "." in unwrapped(listed)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_help_shows_no_python_types(lm, command):
    status, out, _ = lm(command, "--help")
    assert status == 0 and "--plugin" in out
    assert not re.search(r"<(str|list|Path|path)\b", out)


def test_training_says_what_each_preset_is_for(lm):
    listed = unwrapped(section(lm("train", "--help")[1], "Presets"))
    assert listed.startswith("tiny")
    for name, path in presets().items():
        purpose = path.read_text("utf-8").splitlines()[0]
        assert re.fullmatch(r"# [A-Z].*\.", purpose), f"{name} must open with what it is for"
        assert name + unwrapped(purpose[1:]) in listed


def test_training_has_every_option_in_a_group(lm):
    out = lm("train", "--help")[1]
    assert "--data SOURCE" in section(out, "The run")
    assert "--price USD" in section(out, "Planning")
    others = re.findall(r"^  (-[\w-]+)", section(out, "Other options"), re.M)
    assert others == ["--profile", "--plugin", "-h"]


@pytest.mark.slow
def test_the_examples_that_need_no_download_can_be_planned(lm):
    write("notes/a.txt", "Some words. " * 1000)
    examples = re.findall(r"^    lm (.*)", section(lm("train", "--help")[1], "Examples"), re.M)
    assert len(examples) == 5
    for example in examples:
        if "--init" not in example:
            status, out, _ = lm(*shlex.split(example), "--dry-run")
            assert status == 0 and "Plan:" in out


def test_help_loads_neither_jax_nor_the_schema():
    command = [sys.executable, "-X", "importtime", "-m", "lm", "train", "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not imported & {"jax", "numpy", "lm.config.schema"}
