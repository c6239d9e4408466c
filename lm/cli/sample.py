"""`lm sample`."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, cast

from typer import Argument, Context, Option

from lm.cli import reading, standard_input
from lm.cli.process import show, typed_text
from lm.errors import UserError, log
from lm.runtime.tuning import tune_for_inference

if TYPE_CHECKING:
    from lm.inference.options import GenerationOptions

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
    json_schema: Annotated[
        Path | None, Option(metavar="FILE", help="Write only JSON that fits this schema.")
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
    precision: reading.PrecisionOption = "auto",
) -> None:
    """Continue a text, hold a conversation, or summarize, answer or translate."""
    if [prompt is not None, prompts is not None, interactive].count(True) > 1:
        raise UserError("Give only one of PROMPT, --prompts and --interactive.")
    if passage is not None and passage_file is not None:
        raise UserError("Give --passage or --passage-file, not both.")
    if ignore_columns and not prompts:
        raise UserError("--ignore-columns needs --prompts.")
    if system is not None and not chat:
        raise UserError("A system message needs --chat.")
    if chat and (task or raw):
        raise UserError(f"Give --chat or {'--task' if task else '--raw'}, not both.")
    if chat and prompt is None and prompts is None:
        interactive = True
        if num_samples > 1:
            raise UserError("A conversation has one reply a turn. For several, give a PROMPT.")
    tune_for_inference()
    from lm.cli.consoles import CONSOLES
    from lm.config.kinds import kind_of
    from lm.evaluation.wrapping import task_in
    from lm.exchange.models import find_model
    from lm.inference.handle import stored_handle
    from lm.inference.loaded import load_model
    from lm.inference.prompting import prompting_for

    # All that can be refused is refused before the weights are read.
    options = _generation_options(context.params)
    wrapper = task_in(options)
    stored = find_model(model)
    prompting = prompting_for(stored_handle(stored)).for_call(options, wrapper)
    console = CONSOLES[kind_of(stored.config)](
        prompting, options, wrapper, num_samples, as_json or logprobs, logprobs
    )
    messages = [] if system is None else [_message("system", typed_text(system))]
    if chat:
        prompting.check_can_chat(messages)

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
    if file := console.file_of_prompts(prompts, is_piped):
        texts = console.read_prompts(file, encoding, ignore_columns, chat)
    elif prompt == "-" or is_piped:
        texts = [console.read_piped(encoding)]
    else:
        console.refuse_file_name(prompt)
        texts = [typed_text(prompt or "")]
    # If one row is a conversation, then the others are too, though their system cells are blank.
    if chat or any(isinstance(text, list) for text in texts):
        prompting.check_can_chat(messages)
        texts = [_conversation(messages, text) for text in texts]

    printer = partial(console.print_samples, load_model(stored, precision))

    def reply(text: str) -> None:
        """A turn that fails, or that Ctrl-C stops, is left out of the conversation."""
        asked = _message("user", text)
        answer = printer([[*messages, asked]])
        messages.extend([asked, _message("assistant", answer)])

    if interactive:
        _converse(reply if chat else lambda text: printer([text]), chat)
    else:
        printer(texts)


def _generation_options(given: dict[str, Any]) -> "GenerationOptions":
    """From the command's own options, most of which have the same names."""
    from lm.inference.options import GenerationOptions, check_options
    from lm.ingest.readers.prompts import read_whole

    options: Any = {name: given.get(name) for name in GenerationOptions.__annotations__}
    options["stop"] = [typed_text(text) for text in given["stop"] or []]
    reading.refuse_file_name(given["passage"], "--passage-file")
    if given["passage_file"]:
        options["passage"] = read_whole(Path(given["passage_file"]), given["encoding"])
    if options["passage"]:
        options["passage"] = typed_text(options["passage"])
    if given["json_schema"]:
        options["json_schema"] = _read_schema(Path(given["json_schema"]))
    if given["source"] or given["target"]:
        options["languages"] = [typed_text(given[side] or "") for side in ("source", "target")]
    check_options(options, given["num_samples"])
    if any("\\n" in text for text in options["stop"]):
        log.info("Note: --stop takes \\n as it is. For a newline, write $'\\n' in most shells.")
    return cast(GenerationOptions, options)


def _read_schema(path: Path) -> object:
    from lm.ingest.readers.prompts import read_whole

    if standard_input.is_named_by(path):
        raise UserError("--json-schema needs a file, since standard input is for the prompt.")
    try:
        schema = json.loads(read_whole(path, None))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise UserError(f'{path} must hold a JSON schema, such as {{"type": "integer"}}.')
    return schema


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


def _converse(answer: Callable[[str], object], is_chat: bool) -> None:
    at_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if at_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
    given, made = ("message", "reply") if is_chat else ("prompt", "sample")
    if standard_input.is_piped():
        log.info("Note: each line is a %s. To send it all as one, give - as the PROMPT.", given)
    else:
        log.info("Type a %s. Ctrl-C stops a %s, and Ctrl-D leaves.", given, made)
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
