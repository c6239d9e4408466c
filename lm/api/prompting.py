"""From a prompt to requests: as text, a conversation, a task, or a tuned run's input."""

import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from lm.api.options import DRAWING, GenerationOptions, with_options
from lm.config.model import ModelConfig
from lm.data.token_records import encode_input
from lm.errors import UserError, log
from lm.evaluation.prompts import Prompter
from lm.evaluation.wrapping import TaskPrompt
from lm.inference.requests import (
    GenerationRequest,
    Sampling,
    ScoreRequest,
    score_request,
    split_source,
)
from lm.ingest.readers.templates import BARE, Template
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.chat import cut_points, encode_chat

MAX_TOKENS = 200
SAMPLING = Sampling(temperature=0.8)

Messages = Sequence[Mapping[str, str]]  # each with a role and its content
Prompt = str | Messages


@dataclass
class Prompting:
    tokenizer: Tokenizer
    config: ModelConfig
    template: Template | None = None  # of a run that was tuned on examples
    _noted: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.template = self.template or (BARE if self.translates else None)

    @property
    def context(self) -> int:
        return self.config.context

    @property
    def translates(self) -> bool:
        return self.config.encoder_layers > 0

    def gets_an_answer(self, options: GenerationOptions) -> bool:
        """Whether it is put as the run's examples were."""
        if self.translates:
            return True
        return self.template is not None and not (options.get("raw") or options.get("task"))

    def requests(
        self, prompt: Prompt, options: GenerationOptions, task_prompt: TaskPrompt | None
    ) -> Iterator[GenerationRequest]:
        """For the first sample of a prompt, the second, and so on."""
        if isinstance(prompt, str) and self.tokenizer.lost_bytes(prompt):
            self._note("the tokenizer has no token for some of the prompt, which the model misses.")
        if self.translates:
            request = with_options(self._translation(prompt, options), options)
        else:
            request = self._continuation(prompt, options, task_prompt)
        seed = secrets.randbits(63) if options.get("seed") is None else request.seed[0]
        return (replace(request, seed=(seed, n)) for n in itertools.count())

    def to_score(self, context: str, continuation: str) -> ScoreRequest:
        if not self.translates:
            return score_request(self.tokenizer, context, continuation)
        target = self.tokenizer.encode(continuation.strip())
        return ScoreRequest((*self._translation(context, {}).prompt, *target), len(target))

    def is_blank(self, prompt: Prompt) -> bool:
        """Such a line of a file has a blank translation, so that the others keep their places."""
        return self.translates and isinstance(prompt, str) and not prompt.strip()

    def check_sources(self, texts: Sequence[Prompt], options: GenerationOptions) -> None:
        """Before the first is translated."""
        for number, text in enumerate(texts, start=1):
            try:
                if not self.is_blank(text):
                    self._translation(text, options)
            except UserError as error:
                raise UserError(
                    f"Line or row {number:,}: " * (len(texts) > 1) + str(error)
                ) from None

    def _translation(self, text: Prompt, options: GenerationOptions) -> GenerationRequest:
        """It is greedy, unless an option says how to draw."""
        check_translator(options.get("task"), is_chat=not isinstance(text, str))
        assert isinstance(text, str)
        if not text.strip():
            raise UserError("An encoder-decoder needs a text to translate.")
        template = self.template if self.template and not options.get("raw") else BARE
        draws = any(options.get(name) is not None for name in DRAWING)
        tokens = tuple(self._input_tokens(template, text, 0))
        split_source(tokens, self.tokenizer, self.config)  # which refuses too long a one
        max_tokens = options.get("max_tokens") or self.context
        return GenerationRequest(tokens, max_tokens, SAMPLING if draws else Sampling())

    def _continuation(
        self, prompt: Prompt, options: GenerationOptions, task_prompt: TaskPrompt | None
    ) -> GenerationRequest:
        max_tokens = options.get("max_tokens") or MAX_TOKENS
        if not isinstance(prompt, str):
            _check_conversation(prompt, task_prompt)
            request = self._within_context(self._chat_tokens(prompt, max_tokens), max_tokens)
        elif task_prompt:
            request = self._task(task_prompt, prompt, options.get("max_tokens"))
        elif self.template and self.gets_an_answer(options):
            tokens = self._input_tokens(self.template, prompt, max_tokens)
            request = self._within_context(tokens, max_tokens)
        else:
            request = GenerationRequest(self.tokenizer.encode_prompt(prompt), max_tokens, SAMPLING)
            if self.tokenizer.joins_spaces and prompt.endswith(" "):
                self._note("a last space changes tokenization, and often spoils what follows.")
        request = with_options(request, options)
        if len(request.prompt) + request.max_tokens > self.context + 1:
            if request.beams > 1:
                self._note(f"a search ends when it fills the context of {self.context} tokens.")
            if request.beams == 1 or len(request.prompt) > self.context:
                self._note(
                    f"whenever the text outgrows the context of {self.context} tokens, its last "
                    f"{self.context // 2} are kept."
                )
        return request

    def _within_context(self, tokens: Sequence[int], max_tokens: int) -> GenerationRequest:
        """A sliding window would lose the template's marks."""
        if len(tokens) > self.context:
            raise UserError(
                f"The message takes {len(tokens):,} tokens with its template, and the context "
                f"holds {self.context:,}. Shorten it."
            )
        room = self.context + 1 - len(tokens)
        return GenerationRequest(tuple(tokens), min(max_tokens, room), SAMPLING)

    def _task(self, task: TaskPrompt, text: str, max_tokens: int | None) -> GenerationRequest:
        query = task.ask(text, Prompter(self.tokenizer, self.context), max_tokens)
        assert isinstance(query.request, GenerationRequest)
        if "cut_text" in query.shortened and task.name != "summarize":
            raise UserError(
                f"The text to {task.name} does not fit the context of {self.context:,} tokens, "
                "with room for the answer. Give it in parts, or lower --max-tokens."
            )
        if "cut_text" in query.shortened:  # As in the benchmark, the summary is of its start.
            self._note(f"the text's end is cut, to fit the context of {self.context} tokens.")
        elif "dropped_examples" in query.shortened:
            self._note(f"not all solved examples fit the context of {self.context} tokens.")
        return query.request

    def _input_tokens(self, template: Template, text: str, max_tokens: int) -> Sequence[int]:
        if not template.prompt:
            return self._chat_tokens([{"role": "user", "content": text}], max_tokens)
        first, *others = template.columns
        if others and not text.lstrip().startswith("{"):
            self._note(f"a text fills {first}. To fill {', '.join(others)} too, give JSON.")
        return encode_input(text, template, self.tokenizer, self.translates)

    def _chat_tokens(self, messages: Messages, max_tokens: int) -> Sequence[int]:
        """The oldest turns make room for the reply. A system message stays."""
        tokenizer, room = self.tokenizer, self.context - min(max_tokens, self.context // 2)
        tokens = encode_chat(tokenizer, messages)
        system = [message for message in messages[:1] if message["role"] == "system"]
        for start in cut_points(tokenizer, messages, self.context // 4):
            if len(tokens) <= room:
                break
            self._note(f"the oldest turns are left out, to fit the context of {self.context}.")
            tokens = encode_chat(tokenizer, [*system, *messages[start:]])
        return tokens

    def _note(self, text: str) -> None:
        if text not in self._noted:
            self._noted.add(text)
            log.info("Note: %s", text)


def check_translator(task: str | None, is_chat: bool) -> None:
    if is_chat or task:
        what = "choose its languages" if task == "translate" else task or "chat"
        raise UserError(
            f"An encoder-decoder cannot {what}: it turns a text into its "
            "target, as it was trained to. Give that text alone, as in: lm sample MODEL TEXT"
        )


def _check_conversation(prompt: object, task_prompt: TaskPrompt | None) -> None:
    if not (isinstance(prompt, Sequence) and all(isinstance(m, Mapping) for m in prompt)):
        raise UserError(
            "A prompt must be a string, or a list of messages. For several at once, give "
            "Model.sample a list of them."
        )
    if task_prompt:
        raise UserError("A task takes a text, and not a conversation.")
