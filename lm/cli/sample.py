"""`lm sample`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

import lm
from lm.cli import reading, standard_input
from lm.cli.process import show, typed_text
from lm.errors import UserError, log
from lm.runtime.machine import use_own_tpus_only
from lm.runtime.tuning import tune_process

Message = dict[str, str]


def sample(
    context: Context,
    model: reading.ModelName,
    prompt: Annotated[
        str | None,
        Argument(
            metavar="[PROMPT]", help="Text to continue or translate; by default, what is piped in."
        ),
    ] = None,
    max_tokens: Annotated[
        int | None,
        Option(metavar="N", help="The most tokens to add (200; in a translation, no limit)."),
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
    beams: Annotated[
        int | None, Option(metavar="K", help="Search for the likeliest text, K at a time.")
    ] = None,
    length_penalty: Annotated[
        float | None, Option(metavar="L", help="For --beams: higher favours longer texts (1).")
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
    ignore_columns: Annotated[
        str | None, Option(metavar="A,B", help="Columns of that table to leave out of the prompts.")
    ] = None,
    interactive: Annotated[
        bool, Option("--interactive", "-i", help="Load once, and ask for prompt after prompt.")
    ] = False,
    chat: Annotated[
        bool, Option("--chat", help="Converse, through the model's own chat template.")
    ] = False,
    raw: Annotated[
        bool, Option("--raw", help="Continue the text as it is, without a tuned run's template.")
    ] = False,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="For --chat: the system message.")
    ] = None,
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
    precision: reading.PrecisionName = "auto",
) -> None:
    """Continue a text, hold a conversation, or summarize, answer or translate."""
    if (prompt is not None) + (prompts is not None) + interactive > 1:
        raise UserError("Give only one of PROMPT, --prompts and --interactive.")
    if passage is not None and passage_file is not None:
        raise UserError("Give --passage or --passage-file, not both.")
    if ignore_columns and not prompts:
        raise UserError("--ignore-columns needs --prompts.")
    if system is not None and not chat:
        raise UserError("A system message needs --chat.")
    if chat and (task or raw):
        raise UserError(f"Give --chat or --{'task' if task else 'raw'}, not both.")
    if chat and prompt is None and prompts is None:
        interactive = True
        if num_samples > 1:
            raise UserError("A conversation has one reply a turn. For several, give a PROMPT.")
    use_own_tpus_only()
    tune_process()
    from lm.api.model import open_model
    from lm.api.options import GenerationOptions, check_options
    from lm.api.prompting import check_translator
    from lm.config.kinds import check_use
    from lm.exchange.models import find_model
    from lm.ingest.readers.prompt_rows import PromptReader
    from lm.ingest.readers.prompts import has_header, read_prompts, read_whole
    from lm.tokenizer.chat import encode_chat

    reading.refuse_file_name(passage, "--passage-file")
    if passage_file:
        passage = read_whole(passage_file, encoding)
    languages = [typed_text(name or "") for name in (source, target)]
    options: Any = {name: context.params.get(name) for name in GenerationOptions.__annotations__}
    options["stop"] = [typed_text(text) for text in stop or []]
    options["passage"] = passage and typed_text(passage)
    options["languages"] = languages if source or target else None
    check_options(options, num_samples)  # A bad value is refused before a long load.
    if any("\\n" in text for text in stop or []):
        log.info("Note: --stop takes \\n as it is. For a newline, write $'\\n' in most shells.")
    stored = find_model(model)
    check_use(stored.name, stored.config, "continue text")
    if translates := stored.config.encoder_layers > 0:
        check_translator(task, chat)
    is_piped = prompt is None and not (prompts or interactive) and standard_input.is_piped()
    is_read = is_piped or interactive or prompt == "-" or standard_input.is_named_by(prompts)
    if standard_input.is_named_by(passage_file):
        if is_read:
            raise UserError("The passage and the prompt cannot both come from standard input.")
        is_read = True
    advice = "To use both, join them, as in: (echo PROMPT; cat FILE) | lm sample MODEL."
    beside = "--prompts" if prompts else "a PROMPT"
    context.with_resource(standard_input.refusing_unread(beside, advice, is_read))
    texts: list[Any]
    if translates and is_piped:  # It learned from lines, and would garble several as one.
        prompts = Path("-")
    if prompts:
        template = None if raw or task or chat else stored.template
        reader = PromptReader(
            template.columns if template else (),
            typed_text(ignore_columns or "").split(","),
            f"--{'task' if task else 'raw'} takes a text" if task or raw else "",
        )
        texts = read_prompts(prompts, encoding, reader.columns, reader, translates)
    elif prompt == "-" or is_piped:
        texts = [read_whole(Path("-"), encoding)]
        if stored.template and not (raw or task) and has_header(texts[0], stored.template.columns):
            raise UserError("A table is piped in. For an answer to each row, add --prompts -.")
    else:
        texts = [typed_text(prompt or "")]
    if task or translates:
        reading.refuse_file_name(prompt, "--prompts" if translates else "<")

    messages = [] if system is None else [_message("system", typed_text(system))]
    # If one row is a conversation, then the others are too, though their system cells are blank.
    if chat or any(isinstance(text, list) for text in texts):
        if translates:
            check_translator(task, is_chat=True)
        texts = [_conversation(messages, text) for text in texts]
        # A model with no template is refused before its weights are read.
        encode_chat(stored.tokenizer, [*messages, _message("user", "Hello")])
    loaded = open_model(stored, precision)
    printer = partial(_print_samples, loaded, options, num_samples, as_json, logprobs)

    def reply(text: str) -> None:
        """A turn that fails, or that Ctrl-C stops, is left out of the conversation."""
        asked = _message("user", text)
        answer = printer([[*messages, asked]])
        messages.extend([asked, _message("assistant", answer)])

    if interactive:
        _converse(reply if chat else lambda text: printer([text]), chat)
    else:
        printer(texts)


def _conversation(
    opening: list[Message], prompt: str | list[Message] | None
) -> list[Message] | None:
    """`opening` has the message of --system, if that is given."""
    if prompt is None:
        return None
    turns = [_message("user", prompt)] if isinstance(prompt, str) else prompt
    if opening and turns[0]["role"] == "system":
        raise UserError("A row has a system message of its own, so leave out --system.")
    return [*opening, *turns]


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _print_samples(
    model: "lm.Model", options: Any, count: int, as_json: bool, logprobs: bool, prompts: list[Any]
) -> str:
    """Returns the last sample's text. A blank row, which is None, gets an empty sample."""
    is_task, as_json, text = bool(options.get("task")), as_json or logprobs, ""
    echoes = not (is_task or model._prompting.gets_an_answer(options)) and not any(
        isinstance(prompt, list) for prompt in prompts
    )
    if len(prompts) == count == 1 and not as_json:
        pieces = model.stream(prompts[0], **options)
        try:
            show(prompts[0] if echoes else "", end="", exact=True)
            for piece in pieces:
                show(piece, end="", exact=True)
                text += piece
        finally:
            show("")
        return text
    for n, result in enumerate(_samples(model, prompts, count, options)):
        text = result.text
        if as_json:
            fields = asdict(result).items()
            show(json.dumps({k: v for k, v in fields if logprobs or k != "logprobs"}))
        elif model._prompting.translates:  # A line for each line, so that the two files align.
            show(" ".join(text.splitlines()), exact=True)
        else:
            rule = "-" * 40 + "\n" if n and not is_task else ""
            show(rule + (result.prompt if echoes else "") + text, exact=True)
    return text


def _samples(
    model: "lm.Model", prompts: list[Any], count: int, options: Any
) -> Iterator["lm.Sample"]:
    blank = lm.Sample("", "", [], "stop", 0, [])
    if model._prompting.translates:  # It keeps a blank's place itself, and numbers lines in errors.
        yield from model._samples(
            [prompt or "" for prompt in prompts], count, options, in_groups=True
        )
        return
    given = [prompt for prompt in prompts if prompt is not None]
    made = model._samples(given, count, options, in_groups=True)
    for prompt in prompts:
        for _ in range(count):
            yield blank if prompt is None else next(made)


def _converse(answer: Callable[[str], object], is_chat: bool) -> None:
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
    nouns = ("message", "reply") if is_chat else ("prompt", "sample")
    if standard_input.is_piped():
        log.info("Note: each line is a %s. To send it all as one, give - as the PROMPT.", nouns[0])
    else:
        log.info("Type a %s. Ctrl-C stops a %s, and Ctrl-D leaves.", *nouns)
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
                if text.strip() or not is_chat:
                    answer(text)
        except UserError as error:
            log.error("Error: %s", error)
