"""From a prompt to requests. There is a class for each way to prompt a model.

`prompting_for` chooses the way in which the model was trained, and a call's options may change it.
"""

import itertools
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

from lm.config.kinds import CAUSAL, ENCODER_DECODER, ModelKind, check_use, kind_of
from lm.config.model import ModelConfig
from lm.data.template import BARE, Template, encode_input
from lm.errors import UserError, log
from lm.inference.handle import ModelHandle
from lm.inference.options import GenerationOptions, TaskName, says_how_to_draw, with_options
from lm.inference.requests import (
    GenerationRequest,
    Sampling,
    ScoreRequest,
    TooLong,
    score_request,
    split_source,
)
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.chat import cut_points, encode_chat

MAX_TOKENS = 200
SAMPLING = Sampling(temperature=0.8)

Messages = Sequence[Mapping[str, str]]  # each with a role and its content
Prompt = str | Messages


@dataclass(frozen=True)
class Recipient:
    """The model that gets the prompts, with the notes that its user has already been given."""

    tokenizer: Tokenizer
    config: ModelConfig
    shows_notes: bool = True  # If not, no turn is dropped to fit the context, as none would know.
    _noted: set[str] = field(default_factory=set)

    def note(self, text: str) -> None:
        if self.shows_notes and text not in self._noted:
            self._noted.add(text)
            log.info("Note: %s", text)


class TaskWrapper(Protocol):
    """Puts a user's text into a benchmark's prompt."""

    @property
    def name(self) -> TaskName: ...

    def request(
        self, text: str, recipient: Recipient, max_tokens: int | None
    ) -> GenerationRequest: ...

    def answer(self, generation: str) -> str: ...


def samples_of(
    request: GenerationRequest, options: GenerationOptions
) -> Iterator[GenerationRequest]:
    """The same request again and again, each time with draws of its own."""
    seed = secrets.randbits(63) if options.get("seed") is None else request.seed[0]
    return (replace(request, seed=(seed, n)) for n in itertools.count())


class Prompting(ABC):
    # For a sample shown during training: its options, and what parts it from its prompt.
    preview_options: ClassVar[GenerationOptions] = {"temperature": 0}
    separator: ClassVar[str] = "\n"
    can_continue: ClassVar[bool] = False  # whether what it writes goes on from the prompt's tokens

    def __init__(self, recipient: Recipient):
        self.recipient = recipient
        self.tokenizer = recipient.tokenizer
        self.context = recipient.config.context

    @property
    def columns(self) -> Sequence[str]:
        """Those of a table that make up a prompt, if the model was trained on such a table."""
        return ()

    @abstractmethod
    def for_call(self, options: GenerationOptions, task: TaskWrapper | None) -> "Prompting":
        """The way to prompt that one call asks for."""

    @abstractmethod
    def request(self, prompt: Prompt, options: GenerationOptions) -> GenerationRequest: ...

    @abstractmethod
    def request_of_ids(self, ids: tuple[int, ...], options: GenerationOptions) -> GenerationRequest:
        """The model reads these as they are, with no template."""

    @abstractmethod
    def score_request(self, context: str, continuation: str) -> ScoreRequest: ...

    @abstractmethod
    def check_can_chat(self, opening: Messages) -> None: ...

    def requests(self, prompt: Prompt, options: GenerationOptions) -> Iterator[GenerationRequest]:
        """For the first sample of a prompt, the second, and so on."""
        is_worth_checking = self.recipient.shows_notes
        if is_worth_checking and isinstance(prompt, str) and self.tokenizer.lost_bytes(prompt):
            self.recipient.note(
                "the tokenizer has no token for some of the prompt, which the model misses."
            )
        return samples_of(self.request(prompt, options), options)

    def check_all(self, prompts: Sequence[Prompt | None], options: GenerationOptions) -> None:
        """Refuses a bad prompt before the first is answered, where that is worth a second pass."""
        return

    def is_blank(self, prompt: Prompt) -> bool:
        """Whether it gets an empty answer, without the model being asked."""
        return False

    def echo(self, prompt: Prompt) -> str:
        """What a terminal shows before the generated text."""
        return ""

    def answer(self, generation: str) -> str:
        return generation.lstrip(" ")

    def answer_in_pieces(self, pieces: Iterator[str]) -> Iterator[str]:
        for piece in pieces:
            if start := piece.lstrip(" "):
                yield start
                yield from pieces

    def _fill(self, template: Template, text: str, *, for_encoder: bool) -> tuple[int, ...]:
        first, *others = template.columns
        if others and not text.lstrip().startswith("{"):
            self.recipient.note(
                f"a text fills {first}. To fill {', '.join(others)} too, give JSON."
            )
        return encode_input(text, template, self.tokenizer, for_encoder)


class CausalPrompting(Prompting):
    """A causal model takes conversations and tasks too. The subclasses differ on a plain text."""

    can_continue = True

    def for_call(self, options: GenerationOptions, task: TaskWrapper | None) -> Prompting:
        if task:
            return Tasking(self.recipient, task)
        return Continuing(self.recipient) if options.get("raw") else self

    def request(self, prompt: Prompt, options: GenerationOptions) -> GenerationRequest:
        if isinstance(prompt, str):
            request = self._text_request(prompt, options.get("max_tokens"))
        else:
            request = self._chat_request(prompt, options.get("max_tokens") or MAX_TOKENS)
        request = with_options(request, options)
        if len(request.prompt) + request.max_tokens > self.context + 1:
            self._note_full_context(request)
        return request

    def request_of_ids(self, ids: tuple[int, ...], options: GenerationOptions) -> GenerationRequest:
        max_tokens = options.get("max_tokens") or MAX_TOKENS
        return with_options(GenerationRequest(ids, max_tokens, SAMPLING), options)

    def score_request(self, context: str, continuation: str) -> ScoreRequest:
        return score_request(self.tokenizer, context, continuation)

    def check_can_chat(self, opening: Messages) -> None:
        encode_chat(self.tokenizer, [*opening, {"role": "user", "content": "Hello"}])

    @abstractmethod
    def _text_request(self, text: str, max_tokens: int | None) -> GenerationRequest: ...

    def _chat_request(self, messages: Messages, max_tokens: int) -> GenerationRequest:
        """The oldest turns make room for the reply. A system message stays."""
        room = self.context - min(max_tokens, self.context // 2)
        tokens = encode_chat(self.tokenizer, messages)
        system = [message for message in messages[:1] if message["role"] == "system"]
        for start in cut_points(self.tokenizer, messages, self.context // 4):
            if len(tokens) <= room or not self.recipient.shows_notes:
                break
            self.recipient.note(
                f"the oldest turns are left out, to fit the context of {self.context}."
            )
            tokens = encode_chat(self.tokenizer, [*system, *messages[start:]])
        return self._within_context(tokens, max_tokens)

    def _within_context(self, tokens: Sequence[int], max_tokens: int) -> GenerationRequest:
        """A sliding window would lose the template's marks."""
        if len(tokens) > self.context:
            what = "message" if self.recipient.shows_notes else "prompt"
            raise TooLong(
                f"The {what} takes {len(tokens):,} tokens with its template, and the context "
                f"holds {self.context:,}. Shorten it."
            )
        room = self.context + 1 - len(tokens)
        return GenerationRequest(tuple(tokens), min(max_tokens, room), SAMPLING)

    def _note_full_context(self, request: GenerationRequest) -> None:
        if request.beams > 1:
            self.recipient.note(
                f"a search ends when it fills the context of {self.context} tokens."
            )
        if request.beams == 1 or len(request.prompt) > self.context:
            self.recipient.note(
                f"whenever the text outgrows the context of {self.context} tokens, its last "
                f"{self.context // 2} are kept."
            )


class Continuing(CausalPrompting):
    """The text is continued as it is."""

    preview_options: ClassVar[GenerationOptions] = {"top_k": 40, "seed": 0}
    separator = ""

    def _text_request(self, text: str, max_tokens: int | None) -> GenerationRequest:
        tokens = self.tokenizer.encode_prompt(text)
        if self.tokenizer.joins_spaces and text.endswith(" "):
            self.recipient.note("a last space changes tokenization, and often spoils what follows.")
        return GenerationRequest(tokens, max_tokens or MAX_TOKENS, SAMPLING)

    def echo(self, prompt: Prompt) -> str:
        return prompt if isinstance(prompt, str) else ""

    def answer(self, generation: str) -> str:
        return generation

    def answer_in_pieces(self, pieces: Iterator[str]) -> Iterator[str]:
        return pieces


class Answering(CausalPrompting):
    """The text is put as the examples were on which the model was tuned."""

    def __init__(self, recipient: Recipient, template: Template):
        super().__init__(recipient)
        self.template = template

    @property
    def columns(self) -> Sequence[str]:
        return self.template.columns

    def _text_request(self, text: str, max_tokens: int | None) -> GenerationRequest:
        max_tokens = max_tokens or MAX_TOKENS
        if not self.template.prompt:  # Its examples were conversations.
            return self._chat_request([{"role": "user", "content": text}], max_tokens)
        return self._within_context(self._fill(self.template, text, for_encoder=False), max_tokens)


class Tasking(CausalPrompting):
    """The text is put into a benchmark's prompt, and the answer is taken as the benchmark does."""

    def __init__(self, recipient: Recipient, task: TaskWrapper):
        super().__init__(recipient)
        self._task = task

    def _text_request(self, text: str, max_tokens: int | None) -> GenerationRequest:
        return self._task.request(text, self.recipient, max_tokens)

    def _chat_request(self, messages: Messages, max_tokens: int) -> GenerationRequest:
        raise UserError("A task takes a text, and not a conversation.")

    def answer(self, generation: str) -> str:
        return self._task.answer(generation)

    def answer_in_pieces(self, pieces: Iterator[str]) -> Iterator[str]:
        return iter([self.answer("".join(pieces))])


class Translating(Prompting):
    """The text is an encoder's source. Decoding is greedy, unless an option says how to draw."""

    def __init__(self, recipient: Recipient, template: Template = BARE):
        super().__init__(recipient)
        self.template = template

    @property
    def columns(self) -> Sequence[str]:
        return self.template.columns

    def for_call(self, options: GenerationOptions, task: TaskWrapper | None) -> Prompting:
        if task:
            raise _cannot("choose its languages" if task.name == "translate" else task.name)
        return Translating(self.recipient) if options.get("raw") else self

    def request(self, prompt: Prompt, options: GenerationOptions) -> GenerationRequest:
        if not isinstance(prompt, str):
            raise _cannot("chat")
        if self.is_blank(prompt):
            raise UserError("An encoder-decoder needs a text to translate.")
        tokens = self.source_tokens(prompt)
        split_source(tokens, self.tokenizer, self.recipient.config)  # It refuses too long a source.
        return self.request_of_ids(tokens, options)

    def request_of_ids(self, ids: tuple[int, ...], options: GenerationOptions) -> GenerationRequest:
        sampling = SAMPLING if says_how_to_draw(options) else Sampling()
        request = GenerationRequest(ids, options.get("max_tokens") or self.context, sampling)
        return with_options(request, options)

    def source_tokens(self, text: str) -> tuple[int, ...]:
        return self._fill(self.template, text, for_encoder=True)

    def score_request(self, context: str, continuation: str) -> ScoreRequest:
        source = self.request(context, {}).prompt
        target = self.tokenizer.encode(continuation.strip())
        return ScoreRequest((*source, *target), len(target))

    def check_can_chat(self, opening: Messages) -> None:
        raise _cannot("chat")

    def check_all(self, prompts: Sequence[Prompt | None], options: GenerationOptions) -> None:
        for number, prompt in enumerate(prompts, start=1):
            if prompt is None or self.is_blank(prompt):
                continue
            try:
                self.request(prompt, options)
            except UserError as error:
                if len(prompts) == 1:
                    raise
                raise UserError(f"Line or row {number:,}: {error}") from None

    def is_blank(self, prompt: Prompt) -> bool:
        return isinstance(prompt, str) and not prompt.strip()


def _cannot(action: str) -> UserError:
    return UserError(
        f"An encoder-decoder cannot {action}: it turns a text into its target, as it was trained "
        "to. Give that text alone, as in: lm sample MODEL TEXT"
    )


# By whether a model knows the template of the examples that it was trained on.
_WITH_TEMPLATE: dict[ModelKind, Callable[[Recipient, Template], Prompting]] = {
    CAUSAL: Answering,
    ENCODER_DECODER: Translating,
}
_WITHOUT_TEMPLATE: dict[ModelKind, Callable[[Recipient], Prompting]] = {
    CAUSAL: Continuing,
    ENCODER_DECODER: Translating,
}


def prompting_for(model: ModelHandle, shows_notes: bool = True) -> Prompting:
    """The way in which a model was trained to be prompted. One that writes no text is refused."""
    check_use(model.name, model.config, "continue text")
    kind = kind_of(model.config)
    recipient = Recipient(model.tokenizer, model.config, shows_notes)
    if model.template is None:
        return _WITHOUT_TEMPLATE[kind](recipient)
    return _WITH_TEMPLATE[kind](recipient, model.template)
