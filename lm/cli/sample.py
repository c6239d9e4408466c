"""`lm sample`."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from lm.cli import reading
from lm.cli.process import harmless, show, typed_text
from lm.errors import UserError, log
from lm.machine import use_own_tpus_only
from lm.tuning import tune_process

if TYPE_CHECKING:
    from lm.api.model import Model, Options

SAMPLES_AT_ONCE = 256  # so that a long file's results appear as it is worked through


def sample(
    model: reading.ModelName,
    prompt: Annotated[
        str | None,
        Argument(metavar="[PROMPT]", help="Text to continue; by default, what is piped in."),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(metavar="N", help="The most tokens to add (200).")
    ] = None,
    temperature: Annotated[float | None, Option(metavar="T", help="0 is greedy (0.8).")] = None,
    top_k: Annotated[int | None, Option(metavar="K", help="Draw from the K likeliest.")] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Draw from the likeliest share P.")
    ] = None,
    min_p: Annotated[
        float | None, Option(metavar="P", help="Drop tokens under P times the likeliest.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(metavar="R", help="Above 1, such as 1.2, discourages repeats.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="S", help="Makes it repeatable.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None,
    num_samples: Annotated[int, Option(metavar="N", min=1, help="Samples of each prompt.")] = 1,
    prompts: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="A prompt a line, or a table with a prompt column; - is stdin."
        ),
    ] = None,
    interactive: Annotated[
        bool, Option("--interactive", "-i", help="Load once, and ask for prompt after prompt.")
    ] = False,
    task: Annotated[
        Literal["summarize", "answer", "translate"] | None,
        Option(help="Put the text in a benchmark's prompt, and print only the answer."),
    ] = None,
    passage: Annotated[
        str | None, Option(metavar="TEXT", help="For answer: what the question is about.")
    ] = None,
    passage_file: Annotated[
        Path | None, Option(metavar="FILE", help="The same, from a file.")
    ] = None,
    source: Annotated[
        str | None, Option("--from", metavar="LANGUAGE", help="For translate, such as French.")
    ] = None,
    target: Annotated[str | None, Option("--to", metavar="LANGUAGE", help="For translate.")] = None,
    encoding: reading.Encoding = None,
    as_json: Annotated[
        bool, Option("--json", help="Print a line of JSON for each sample.")
    ] = False,
    logprobs: Annotated[
        bool, Option("--logprobs", help="--json, with each token's log-probability.")
    ] = False,
    precision: reading.Precision = "auto",
) -> None:
    """Continue a text, or summarize, answer or translate it."""
    if (prompt is not None) + (prompts is not None) + interactive > 1:
        raise UserError("Give only one of PROMPT, --prompts and --interactive.")
    if passage is not None and passage_file is not None:
        raise UserError("Give --passage or --passage-file, not both.")
    use_own_tpus_only()
    tune_process()
    from lm.api.model import check_options, load
    from lm.data.prompts import read_prompts, read_whole

    if passage_file:
        passage = read_whole(passage_file, encoding)
    options: Options = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
        "stop": [typed_text(text) for text in stop or []],
        "task": task,
        "passage": passage and typed_text(passage),
        "languages": [typed_text(name or "") for name in (source, target)]
        if source or target
        else None,
    }
    check_options(options)  # A bad value is refused before a long load.
    if any("\\n" in text for text in stop or []):
        log.info("Note: --stop takes \\n as it is. For a newline, write $'\\n' in most shells.")
    if prompts:
        texts = read_prompts(prompts, encoding)
    elif prompt == "-" or (prompt is None and not interactive and reading.is_piped()):
        texts = [read_whole(Path("-"), encoding)]
    else:
        texts = [typed_text(prompt or "")]
    for text, how in ((prompt, "<"), (passage, "--passage-file")):
        if task and text and os.path.isfile(text):
            log.info("Note: %s is taken as text. For the file, write %s %s", text, how, text)

    printer = _Printer(load(model, precision=precision), options, num_samples, as_json, logprobs)
    if interactive:
        _converse(printer)
    else:
        printer.print(texts)


@dataclass
class _Printer:
    model: "Model"
    options: "Options"
    num_samples: int
    as_json: bool
    logprobs: bool

    def print(self, texts: list[str]) -> None:
        is_task, as_json = bool(self.options.get("task")), self.as_json or self.logprobs
        if len(texts) == self.num_samples == 1 and not as_json:
            pieces = self.model.stream(texts[0], **self.options)
            try:
                show("" if is_task else texts[0], end="")
                for piece in pieces:
                    show(piece, end="")
            finally:
                show("")
            return
        size = max(1, SAMPLES_AT_ONCE // self.num_samples)
        groups = (texts[start : start + size] for start in range(0, len(texts), size))
        results = (
            result
            for group in groups
            for result in self.model.sample(group, num_samples=self.num_samples, **self.options)
        )
        for n, result in enumerate(results):
            if as_json:
                fields = asdict(result).items()
                show(json.dumps({k: v for k, v in fields if self.logprobs or k != "logprobs"}))
            elif is_task:
                show(result.text)
            else:
                show(("-" * 40 + "\n" if n else "") + result.prompt + result.text)


def _converse(printer: _Printer) -> None:
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
    log.info("Type a prompt. Ctrl-C stops a sample, and Ctrl-D leaves.")
    while True:
        try:
            text = typed_text(input("> " if at_terminal else "")).removesuffix("\r")
        except EOFError:
            show("", end="\n" if at_terminal else "")
            return
        except KeyboardInterrupt:
            show("", end="\n" if at_terminal else "")
            continue
        try:
            with suppress(KeyboardInterrupt):
                printer.print([text])
        except UserError as error:
            log.error("Error: %s", harmless(str(error)))
