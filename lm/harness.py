"""lm-evaluation-harness's tasks on our models. It needs the `harness` extra.

    python -m lm.harness --model jaxlm --model_args pretrained=runs/mine --tasks piqa

`HarnessModel` is public.
"""

from collections.abc import Sequence
from typing import Any

from lm.api.model import AnyModel, handle_of
from lm.config.base import Precision
from lm.config.kinds import ENCODER_DECODER, check_use, kind_of
from lm.errors import UserError
from lm.inference.requests import GenerationRequest, Sampling, Score, score_request
from lm.runtime.devices import local_devices

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install it with `make install EXTRAS=harness`.") from None

_SAMPLING = ("top_k", "top_p", "min_p", "repetition_penalty")
_SEARCH = ("num_beams", "length_penalty")
_KNOWN_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", *_SAMPLING, *_SEARCH}


@register_model("jaxlm")
class HarnessModel(LM):  # type: ignore[misc]
    """`pretrained` is any MODEL, or a loaded `lm.Model`."""

    def __init__(
        self,
        pretrained: AnyModel,
        precision: Precision = "auto",
        seed: int = 0,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        device: str | None = None,  # The harness always passes one, for torch; JAX finds its own.
        trust_remote_code: bool = False,  # Its flag of that name adds this. No model's code is run.
    ):
        super().__init__()
        model = handle_of(pretrained)
        check_use(model.name, model.config, "continue text")
        if kind_of(model.config) is ENCODER_DECODER:
            raise UserError(
                "The harness's tasks are for models that continue text. Measure an encoder-decoder "
                "with `lm score --generate`."
            )
        self._engine = model.start_engine(precision, local_devices())
        self._seed = seed
        # The harness passes 1 when the user said nothing, and 1 would share no prefix.
        chosen = int(str(batch_size)) if str(batch_size).isdecimal() else 0
        self._batch_size = chosen if chosen > 1 else max_batch_size

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        scores = self._score([request.args for request in requests])
        return self._cached("loglikelihood", requests, [(s.logprob, s.greedy) for s in scores])

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        scores = self._score([("", request.args[0]) for request in requests])
        return self._cached("loglikelihood_rolling", requests, [s.logprob for s in scores])

    def generate_until(self, requests: list[Instance]) -> list[str]:
        ours = [self._generation(n, *request.args) for n, request in enumerate(requests)]
        answers = dict(self._engine.generate(ours, self._batch_size))
        return self._cached("generate_until", requests, [answers[n].text for n in range(len(ours))])

    def _score(self, pairs: Sequence[tuple[str, str]]) -> list[Score]:
        requests = [score_request(self._engine.tokenizer, *pair) for pair in pairs]
        scores = dict(self._engine.score(requests, self._batch_size))
        return [scores[n] for n in range(len(requests))]

    def _generation(self, index: int, prompt: str, given: dict[str, Any]) -> GenerationRequest:
        settings = normalize_gen_kwargs(given)
        if unknown := settings.keys() - _KNOWN_SETTINGS:
            name = min(unknown)
            raise UserError(f"The task sets {name}, which lm's generation does not implement.")
        beams = settings.get("num_beams", 1)
        length_penalty = settings.get("length_penalty", 1)
        if beams > 1 and settings["do_sample"]:
            raise UserError(
                "The task sets num_beams with do_sample, and lm's search draws nothing."
            )
        temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0.0
        sampling = Sampling(temperature, **{k: settings[k] for k in _SAMPLING if k in settings})
        # As the harness does, a long prompt loses its start; but it always keeps some room.
        context = self._engine.context
        wanted = settings["max_gen_toks"]
        budget = wanted if wanted < context else context // 2
        tokens = self._engine.tokenizer.encode_prompt(prompt)[budget - context :]
        stop = tuple(filter(None, settings["until"]))
        return GenerationRequest(
            tokens, budget, sampling, stop, (self._seed, index), beams, length_penalty
        )

    def _cached(self, kind: str, requests: list[Instance], answers: list[Any]) -> list[Any]:
        for request, answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial(kind, request.args, answer)
        return answers


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    from lm.cli.process import run
    from lm.runtime.tuning import tune_for_inference

    tune_for_inference()
    run(cli_evaluate)
