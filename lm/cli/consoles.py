"""How `lm sample` reads its prompts and prints its samples, for each kind of model."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from lm.cli import reading
from lm.cli.process import show, typed_text
from lm.config.kinds import CAUSAL, ENCODER_DECODER, ModelKind
from lm.errors import Caution, UserError, tell
from lm.inference.loaded import LoadedModel
from lm.inference.options import GenerationOptions
from lm.inference.prompting import Prompt, Prompting, TaskWrapper
from lm.ingest.readers.prompt_rows import PromptReader
from lm.ingest.readers.prompts import has_header, read_prompts, read_whole

_RULE = "-" * 40 + "\n"  # between samples


@dataclass(frozen=True)
class Console:
    """A prompt and its sample may each have many lines."""

    prompting: Prompting
    options: GenerationOptions
    task: TaskWrapper | None
    count: int  # of each prompt's samples
    as_json: bool
    has_logprobs: bool

    keeps_blank_lines: ClassVar[bool] = False

    def file_of_prompts(self, named: Path | None, is_piped: bool) -> Path | None:
        return named

    def refuse_file_name(self, prompt: str | None) -> None:
        if self.task:
            reading.refuse_file_name(prompt, "<")

    def read_prompts(
        self, path: Path, encoding: str | None, ignore_columns: str | None, is_chat: bool
    ) -> list[Any]:
        reader = PromptReader(
            () if is_chat else self._columns,
            typed_text(ignore_columns or "").split(","),
            f"{self._text_option} takes a text" if self._text_option else "",
        )
        return read_prompts(path, encoding, reader.columns, reader, self.keeps_blank_lines)

    def read_piped(self, encoding: str | None) -> str:
        text = read_whole(Path("-"), encoding)
        if has_header(text, self._columns):
            raise UserError("A table is piped in. For an answer to each row, add --prompts -.")
        return text

    def print_samples(self, model: LoadedModel, prompts: Sequence[Prompt | None]) -> str:
        """Returns the last sample's text. A blank row, which is None, gets an empty sample."""
        streams = not self.as_json and not self._has_schema
        if len(prompts) == self.count == 1 and prompts[0] is not None and streams:
            return self._stream(model, prompts[0])
        text = ""
        samples = model.samples(prompts, self.count, self.options, self.task, in_groups=True)
        for n, sample in enumerate(samples):
            text = sample.text
            if self.as_json:
                fields = asdict(sample)
                if not self.has_logprobs:
                    del fields["logprobs"]
                show(json.dumps(fields))
            elif self._has_schema:  # A line each, for a program to read.
                show(text, exact=True)
                if sample.finish_reason == "length":
                    tell([Caution(f"the JSON on line {n + 1} is cut short. Raise --max-tokens.")])
            else:
                show(self._among_others(n, prompts[n // self.count] or "", text), exact=True)
        return text

    @property
    def _has_schema(self) -> bool:
        return self.options.get("json_schema") is not None

    @property
    def _text_option(self) -> str | None:
        """The option that makes each prompt a plain text, whatever the model was trained on."""
        if self.task:
            return "--task"
        return "--raw" if self.options.get("raw") else None

    @property
    def _columns(self) -> Sequence[str]:
        return () if self._text_option else self.prompting.columns

    def _among_others(self, number: int, prompt: Prompt, text: str) -> str:
        rule = _RULE if number and not self.task else ""
        return rule + self.prompting.echo(prompt) + text

    def _stream(self, model: LoadedModel, prompt: Prompt) -> str:
        pieces = model.stream(prompt, self.options, self.task)
        text = ""
        try:
            show(self.prompting.echo(prompt), end="", exact=True)
            for piece in pieces:
                show(piece, end="", exact=True)
                text += piece
        finally:
            show("")
        return text


class LineConsole(Console):
    """Line n of the output is the translation of line n of the input."""

    keeps_blank_lines = True

    def file_of_prompts(self, named: Path | None, is_piped: bool) -> Path | None:
        """The model learned from lines, and would garble several as one."""
        return Path("-") if is_piped else named

    def refuse_file_name(self, prompt: str | None) -> None:
        reading.refuse_file_name(prompt, "--prompts")

    def _among_others(self, number: int, prompt: Prompt, text: str) -> str:
        return " ".join(text.splitlines())


CONSOLES: dict[ModelKind, type[Console]] = {CAUSAL: Console, ENCODER_DECODER: LineConsole}
