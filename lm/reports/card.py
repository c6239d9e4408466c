"""The model card of an export: what the model is, how it was trained, and how it scored."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lm.config import kinds
from lm.config.addresses import is_address, without_secrets
from lm.config.model import ModelConfig
from lm.config.portable import portable
from lm.config.schema import Config
from lm.data.template import Template
from lm.errors import UserError, escape
from lm.evaluation.folder import ResultsFolder
from lm.evaluation.results import Result
from lm.exchange.hf.export import CardWriter
from lm.exchange.hf.families import nearest_family
from lm.exchange.models import StoredModel
from lm.inference.engine import fingerprints
from lm.model.parameters import count_parameters
from lm.network import hub
from lm.reports.table import format_table
from lm.runs.checkpoints import Arrays
from lm.runs.metrics import read_metrics
from lm.runs.record import Corpus, RunRecord

_HEAD = """\
---
library_name: {library}
pipeline_tag: {tag}
---

# {name}

{kind} of {parameters:,} parameters, with a context of {context:,} tokens.
{does}. It can be wrong or offensive, and can repeat what it was trained on.

```python
{imports}

folder = "."  # the one that holds this file, or its name on the hub
model = {loader}.from_pretrained(folder)
tokenizer = AutoTokenizer.from_pretrained(folder)
```"""
_PUNCTUATION = re.compile(r"[!-,/:-@\[-`{-~]")  # ASCII's, less the hyphen and the full stop
_PRIVATE = ("dial.", "log.", "checkpoint.", "data.", "train.init", "train.sample_prompt")
_FINGERPRINT_DIGITS = 16  # that a result keeps


def _about_prompts(template: Template) -> list[str]:
    if not template.prompt:
        return ["It was tuned on conversations. Use the tokenizer's `apply_chat_template`."]
    return [
        "It was tuned to answer this prompt, with each `{column}` filled in, and then to end:",
        _verbatim(json.dumps(template.prompt.rstrip(" "), ensure_ascii=False)),
        "The tokenizer's `apply_chat_template` puts a user's message in that prompt.",
    ]


def _about_sources(template: Template) -> list[str]:
    if template.is_bare:
        return ["Give it the source alone, stripped of spaces. The tokenizer adds the end token."]
    return _about_prompts(template)


def _about_texts(template: Template) -> list[str]:
    given = "a pair of texts" if len(template.texts) > 1 else "one text"
    return [f"It was trained to give {given} one of its labels."]


def _about_labels(config: ModelConfig) -> list[str]:
    return ["Its labels:", _verbatim(json.dumps(config.labels, ensure_ascii=False))]


@dataclass(frozen=True)
class _Wording:
    tag: str  # the hub's
    what: str
    does: str
    task: str  # how the name of its Auto class ends
    about_input: Callable[[Template], list[str]] = _about_prompts
    about_output: Callable[[ModelConfig], list[str]] = lambda _: []
    unit: str = "a token"  # of its loss
    units: str = "tokens"
    without_results: tuple[str, ...] = ()
    does_when_tuned: str | None = None  # on examples, if that is something else


_NO_ZERO_SHOT = ("No zero-shot scores were given.",)
_WORDING = {
    kinds.CAUSAL: _Wording(
        "text-generation",
        "A causal language model",
        "It continues text",
        "ForCausalLM",
        without_results=_NO_ZERO_SHOT,
        does_when_tuned="It replies to prompts",
    ),
    kinds.ENCODER_DECODER: _Wording(
        "translation",
        "An encoder-decoder",
        "It translates a text",
        "ForSeq2SeqLM",
        about_input=_about_sources,
        without_results=_NO_ZERO_SHOT,
    ),
    kinds.MASKED: _Wording(
        "fill-mask", "A masked language model", "It fills in [MASK]", "ForMaskedLM"
    ),
    kinds.PERMUTATION: _Wording(
        "text-generation",
        "A permutation language model",
        "It predicts the tokens that `perm_mask` hides",
        "ForCausalLM",
    ),
    kinds.CLASSIFIER: _Wording(
        "text-classification",
        "A classifier",
        "It labels a text",
        "ForSequenceClassification",
        about_input=_about_texts,
        about_output=_about_labels,
        unit="an example",
        units="examples",
    ),
    kinds.HEADLESS: _Wording(
        "feature-extraction", "An encoder", "It gives each token a vector", ""
    ),
}


def card_writer(results: str | Path | None) -> CardWriter:
    """Its card has the scores of the very weights that are exported, from a folder of results.

    With no folder named, it takes any that are in `results`.
    """
    try:
        entries = ResultsFolder(Path(results or "results").expanduser()).read()
    except (UserError, OSError):
        if results is not None:
            raise
        entries = []

    def write(model: StoredModel, step: int | None, parameters: Arrays) -> str:
        scores = _scores_of(model, parameters, entries) if entries else []
        if results is not None and not scores:
            raise UserError(f"{results} has no scores of these weights, other than a demo's.")
        return model_card(model, step, scores)

    return write


def _scores_of(model: StoredModel, parameters: Arrays, entries: Sequence[Result]) -> list[Result]:
    by_precision = fingerprints(model.config, parameters, model.tokenizer)
    own = [fingerprint[:_FINGERPRINT_DIGITS] for fingerprint in by_precision.values()]
    return [
        entry | {"versus": {}}
        for entry in entries
        if entry["protocol"].get("model_fingerprint") in own and not entry["protocol"]["demo"]
    ]


def adapter_card(model: StoredModel, step: int) -> str:
    return model_card(model, step, [], adapter=True)


def model_card(
    model: StoredModel, step: int | None, results: Sequence[Result], adapter: bool = False
) -> str:
    wording, about_input = _WORDING[kinds.kind_of(model.config)], []
    if model.template:
        about_input = wording.about_input(model.template)
        wording = replace(wording, does=wording.does_when_tuned or wording.does)
    parts = [_head(model, wording, adapter)]
    if adapter:
        parts.append(
            "That looks for the base model under the name in `adapter_config.json`. If it is "
            "elsewhere, load it first, and give it to `PeftModel.from_pretrained` with this folder."
        )
    parts += [*about_input, *wording.about_output(model.config)]

    scores = []
    if model.run is None or step is None:
        parts += [
            "## Recipe and data",
            "Converted by lm. See the original's card, and its licence.",
        ]
    else:
        best = model.run.best()
        stopped_at = best.stopped_at if best else None
        parts += _training(model.run.config(), model.run.record(), step, stopped_at)
        row = next((row for row in read_metrics(model.run.metrics) if row["step"] == step), {})
        if model.averaged:  # The run validated only single checkpoints.
            steps = ", ".join(map(str, model.averaged))
            scores.append(
                f"These weights are the mean of the run's at steps {steps}. The run did not "
                "validate that mean, so no loss is given."
            )
        elif row.get("val_loss") is not None:
            scores.append(_validation(row, wording, model.run.record()))
    scores += [_verbatim(format_table(results))] if results else wording.without_results
    if scores:
        parts += ["## Scores", *scores]
    return "\n\n".join(parts) + "\n"


def _head(model: StoredModel, wording: _Wording, adapter: bool) -> str:
    if adapter:
        loader = f"AutoPeftModel{wording.task}"
        imports = f"from peft import {loader}\nfrom transformers import AutoTokenizer"
    else:
        loader = f"AutoModel{wording.task}"
        imports = f"from transformers import {loader}, AutoTokenizer"
    rows = nearest_family(model.config).exported_rows(model.config, model.tokenizer)
    return _HEAD.format(
        library="peft" if adapter else "transformers",
        tag=wording.tag,
        name=_PUNCTUATION.sub(r"\\\g<0>", escape(" ".join(model.name.split()))),
        kind=wording.what,
        parameters=count_parameters(model.config.model_copy(update={"vocab_size": rows})),
        context=model.config.context,
        does=wording.does,
        imports=imports,
        loader=loader,
    )


def _validation(row: Mapping[str, Any], wording: _Wording, record: RunRecord) -> str:
    if plugged := record.plugins_for("train.objective"):
        return (
            f"Validation loss: {row['val_loss']:.4f}. That is the loss of the plug-in's objective "
            f"`{plugged[0].name}`, which need not be the cross-entropy of a token."
        )
    loss = f"{row['val_loss']:.4f} nats {wording.unit}"
    if row.get("val_bits_per_byte"):
        loss += f" ({row['val_bits_per_byte']:.3f} bits a byte)"
    return f"Validation loss: {loss}, on {row.get('val_tokens', 0):,} held-out {wording.units}."


def _training(config: Config, record: RunRecord, step: int, stopped_at: int | None) -> list[str]:
    settings = [
        f"{key} = {json.dumps(value)}"
        for key, value in config.flat().items()
        if value is not None and not key.startswith(_PRIVATE)
        if config.lora.rank or "lora" not in key
    ]
    origin = "train.init" if config.train.init else "data.tokenizer"
    settings.append(f"{origin} = {json.dumps(_public(config.flat()[origin]))}")
    verb = "Fine-tuned from the model that `train.init` names," if config.train.init else "Trained"
    corpus = record.corpus
    parent = record.parent
    branched = f" Up to step {parent.step:,}, that was in another run." if parent else ""
    early = f" The run stopped early, at step {stopped_at:,}." if stopped_at else ""
    return [
        "## Recipe",
        f"{verb} with lm for {step:,} of {config.train.steps:,} steps, "
        f"{record.tokens_by(step, config.tokens_per_step):,} tokens.{branched}{early} "
        "Its settings:",
        _verbatim("\n".join(settings), "toml"),
        "## Data",
        f"{corpus.get('train_tokens', 0):,} training tokens, with the fingerprint "
        f"`{corpus.get('fingerprint', ''):.16}`, from:",
        _listed(corpus.get("sources") or config.data.sources),
        *_mixed_text(corpus),
    ]


def _mixed_text(corpus: Corpus) -> list[str]:
    if not (text := corpus.get("text")):
        return []
    tokens = text.get("train_tokens", 0)
    return [f"Plain text of {tokens:,} tokens was mixed in, from:", _listed(text["sources"])]


def _listed(sources: Sequence[str]) -> str:
    return _verbatim("\n".join(_public(name).replace("\n", r"\n") for name in sources))


def _public(source: str) -> str:
    """A card gets published, so it names no local folders, and no address's login or query."""
    if is_address(source):
        address = urlsplit(without_secrets(source))
        return f"{address.scheme}://{address.hostname}{address.path}"
    if source.startswith("hf:") or hub.cached(source):
        return portable(source)
    return Path(portable(source)).name or source


def _verbatim(text: str, language: str = "text") -> str:
    """With control codes spelled out, in a fence longer than any inside it: so it stays text."""
    text = escape(text)
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{text}\n{fence}"
