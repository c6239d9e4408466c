"""The served model: from a request's body to its order, prompted as `lm sample` would prompt it."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial

from lm.inference.decoding import Ranking
from lm.inference.loaded import LoadedModel
from lm.inference.options import GenerationOptions
from lm.inference.prompting import Prompt, prompting_for, samples_of
from lm.inference.requests import GenerationRequest, TooLong
from lm.inference.warming import warm_up
from lm.serving.bodies import ChatBody, CompletionBody, TextOrIds
from lm.serving.choices import Echo, ReplyChoice
from lm.serving.errors import ApiError
from lm.serving.orders import Order
from lm.serving.replies import ChatFormat, CompletionFormat
from lm.serving.worker import DecodingWorker
from lm.upgrades import Json

REPLY_TOKENS = 1024  # in a chat, unless the request says


class Service:
    """It answers to any of `names`, and calls itself by the first. Any thread may use it."""

    def __init__(
        self,
        model: LoadedModel,
        names: Sequence[str],
        rows: int | None = None,
        slots: int | None = None,
    ):
        model.with_defaults({})  # An imported model may have settings that no request could follow.
        self.name = names[0]
        self.tokenizer = model.engine.tokenizer
        self.context = model.engine.context
        self._names = names
        self._model = model
        self._prompting = prompting_for(model.handle, shows_notes=False)
        self._started = int(time.time())
        self._new_worker = partial(DecodingWorker, rows=rows, slots=slots)
        self.worker = self._new_worker(model.engine)
        self._workers = {model.engine: self.worker}
        self._starting_worker = threading.Lock()

    def warm_up(self) -> None:
        """To be called before the first request."""
        engine = self._model.engine
        ranks_prompts = self._prompting.can_continue and not engine.is_int8
        warm_up(engine, self.worker.scheduler, ranks_prompts)
        self.tokenizer.encode("")  # It builds its tables when it is first used.

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def check_name(self, name: str) -> None:
        if name and name not in self._names:
            message = f"This server has only the model {self.name}, and not {name!r:.100}."
            raise ApiError(message, "model", 404, "model_not_found")

    def description(self) -> Json:
        """OpenAI's fields, and then those that the page reads."""
        can = {
            "answer": bool(self._prompting.columns),
            "chat": self._can_chat(),
            "continue": self._prompting.can_continue,
        }
        return {
            "id": self.name,
            "object": "model",
            "created": self._started,
            "owned_by": "lm",
            "max_model_len": self.context,
            "modes": [mode for mode in can if can[mode]],
        }

    def complete(self, body: CompletionBody) -> Order:
        options = self._options(body, 1 if body.max_tokens == 0 else body.max_tokens)
        prompting = self._prompting.for_call({"raw": body.raw}, None)
        if body.echo and not prompting.can_continue:
            raise ApiError("This model's answer does not go on from its prompt.", "echo")
        ranking = Ranking.NONE
        if body.logprobs is not None:
            ranking = Ranking.ALL if body.echo else Ranking.DRAWN
        worker = self._scoring_worker() if ranking is Ranking.ALL else self.worker

        choices, prompt_tokens = [], 0
        for prompt in body.prompts:
            if isinstance(prompt, str):
                samples = prompting.requests(prompt, options)
            else:
                samples = samples_of(prompting.request_of_ids(prompt, options), options)
            trim = prompting.answer if isinstance(prompt, str) else None
            requests = self._first(samples, body.n)
            ids = requests[0].prompt
            prompt_tokens += len(ids)
            jobs = [worker.job(request, ranking) for request in requests]
            echo = self._echo(prompt, ids, body.max_tokens == 0) if body.echo else None
            choices += [ReplyChoice(job, self.tokenizer, trim, echo) for job in jobs]
        reply = CompletionFormat(self.name, self.tokenizer, body.logprobs)
        return Order(worker, choices, reply, prompt_tokens)

    def chat(self, body: ChatBody) -> Order:
        default = min(REPLY_TOKENS, self.worker.scheduler.plan.slots // 2)
        options = self._options(body, body.max_tokens or body.max_completion_tokens or default)
        requests = self._first(self._prompting.requests(self._chat_prompt(body), options), body.n)
        ranking = Ranking.DRAWN if body.logprobs else Ranking.NONE
        choices = [
            ReplyChoice(
                self.worker.job(each, ranking), self.tokenizer, self._prompting.answer, None
            )
            for each in requests
        ]
        reply = ChatFormat(self.name, self.tokenizer, body.top_logprobs if body.logprobs else None)
        return Order(self.worker, choices, reply, len(requests[0].prompt))

    def _options(
        self, body: ChatBody | CompletionBody, max_tokens: int | None
    ) -> GenerationOptions:
        return self._model.with_defaults({**body.options(), "max_tokens": max_tokens})

    def _chat_prompt(self, body: ChatBody) -> Prompt:
        """A run that was tuned on prompts and answers takes a lone message as its prompt."""
        is_lone = [message.role for message in body.messages] == ["user"]
        if self._prompting.columns and is_lone:
            return body.messages[0].content
        if self._can_chat():
            return [message.model_dump(exclude_none=True) for message in body.messages]
        if self._prompting.columns:
            raise ApiError(
                f"{self.name} was trained to answer one text at a time. Send one message, whose "
                "role is user.",
                "messages",
            )
        raise ApiError(
            f"{self.name} has no chat template, so it can only continue text. Use /v1/completions, "
            "or teach it to chat with `lm train --init MODEL --data CHATS`.",
            "messages",
        )

    def _can_chat(self) -> bool:
        return self._prompting.can_continue and self.tokenizer.chat_template is not None

    def _first(self, samples: Iterator[GenerationRequest], count: int) -> list[GenerationRequest]:
        requests = list(itertools.islice(samples, count))
        if (length := len(requests[0].prompt)) > self.context:
            raise TooLong(
                f"The prompt has {length:,} tokens, and the context holds {self.context:,}."
            )
        return requests

    def _echo(self, prompt: TextOrIds, ids: tuple[int, ...], is_all: bool) -> Echo:
        """It is what the model read, which a template or the tokenizer may have changed."""
        read = self.tokenizer.decode(ids)
        if isinstance(prompt, str) and ids == self.tokenizer.encode_prompt(prompt):
            return Echo(prompt if read.endswith(prompt) else read, ids, is_all)
        return Echo(read, ids, is_all)

    def _scoring_worker(self) -> DecodingWorker:
        """Scores are in float32, as `lm zeroshot`'s are. On a GPU that takes a second engine."""
        with self._starting_worker:
            engine = self._model.scorer
            if engine not in self._workers:
                self._workers[engine] = self._new_worker(engine)
            return self._workers[engine]
