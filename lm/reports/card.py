"""The model card of an export: what the model is, how it was trained, and how it scored."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lm.config.addresses import is_address, without_secrets
from lm.config.model import ModelConfig
from lm.config.portable import portable
from lm.config.schema import Config
from lm.errors import escape
from lm.evaluation.results import Result
from lm.exchange.models import StoredModel
from lm.model.parameters import count_parameters
from lm.network import hub
from lm.reports.table import format_table
from lm.runs.metrics import read_metrics
from lm.runs.record import RunRecord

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
_KINDS = {  # the hub's tag, what it is, what it does, and the end of its class's name
    "causal": ("text-generation", "A causal language model", "It continues text", "ForCausalLM"),
    "seq2seq": ("translation", "An encoder-decoder", "It translates a text", "ForSeq2SeqLM"),
    "masked": ("fill-mask", "A masked language model", "It fills in [MASK]", "ForMaskedLM"),
    "permutation": (
        *("text-generation", "A permutation language model"),
        *("It predicts the tokens that `perm_mask` hides", "ForCausalLM"),
    ),
    "classify": (
        *("text-classification", "A classifier"),
        *("It labels a text", "ForSequenceClassification"),
    ),
    "body": ("feature-extraction", "An encoder", "It gives each token a vector", ""),
}
_PUNCTUATION = re.compile(r"[!-,/:-@\[-`{-~]")  # ASCII's, less the hyphen and the full stop
_PRIVATE = ("log.", "checkpoint.", "data.", "train.init", "train.sample_prompt")


def model_card(
    model: StoredModel, step: int | None, results: Sequence[Result], adapter: bool = False
) -> str:
    is_masked = model.config.family == "masked"
    ids = model.tokenizer.vocab_size + (is_masked and not model.tokenizer.has_mask)
    shape = model.config.model_copy(update={"vocab_size": ids})
    name = _PUNCTUATION.sub(r"\\\g<0>", escape(" ".join(model.name.split())))
    sizes = {"parameters": count_parameters(shape), "context": shape.context}
    template, parts = model.template, [_HEAD.format(name=name, **sizes, **_about(shape, adapter))]
    if adapter:
        parts.append(
            "That looks for the base model under the name in `adapter_config.json`. If it is "
            "elsewhere, load it first, and give it to `PeftModel.from_pretrained` with this folder."
        )
    if shape.labels:
        pair = "a pair of texts" if template and template.texts[1:] else "one text"
        labels = _verbatim(json.dumps(shape.labels, ensure_ascii=False))
        parts += [
            f"It was trained to give {pair} one of these labels:" if template else "Its labels:",
            labels,
        ]
    elif template and shape.encoder_layers and template.is_bare:
        parts.append(
            "Give it the source alone, stripped of spaces. The tokenizer adds the end token."
        )
    elif template and template.prompt:
        how = "It was tuned to answer this prompt, with each `{column}` filled in, and then to end:"
        parts += [how, _verbatim(json.dumps(template.prompt.rstrip(" "), ensure_ascii=False))]
        parts.append("The tokenizer's `apply_chat_template` puts a user's message in that prompt.")
    elif template:
        parts.append("It was tuned on conversations. Use the tokenizer's `apply_chat_template`.")
    row: Mapping[str, Any] = {}
    if model.run is None or step is None:
        parts += [
            "## Recipe and data",
            "Converted by lm. See the original's card, and its licence.",
        ]
    else:
        config, record = model.run.config(), model.run.record()
        best = model.run.best()
        parts += _training(config, record, step, best.stopped_at if best else None)
        row = next((r for r in read_metrics(model.run.metrics) if r["step"] == step), {})
    scores = []
    if row.get("val_loss") is not None:
        per_byte = (
            f" ({row['val_bits_per_byte']:.3f} bits a byte)" if row.get("val_bits_per_byte") else ""
        )
        each, units = ("an example", "examples") if shape.labels else ("a token", "tokens")
        scores.append(
            f"Validation loss: {row['val_loss']:.4f} nats {each}{per_byte}, on "
            f"{row.get('val_tokens', 0):,} held-out {units}."
        )
    if shape.is_causal and not shape.labels:
        none = "No zero-shot scores were given."
        scores.append(_verbatim(format_table(results)) if results else none)
    return "\n\n".join([*parts, *["## Scores"] * bool(scores), *scores]) + "\n"


def _about(shape: ModelConfig, adapter: bool) -> dict[str, str]:
    key = "seq2seq" if shape.encoder_layers else shape.family if shape.lm_head else "body"
    tag, kind, does, task = _KINDS["classify" if shape.labels else key]
    loader = f"Auto{'Peft' * adapter}Model{task}"
    imports = f"from transformers import {loader}, AutoTokenizer"
    if adapter:
        imports = f"from peft import {loader}\nfrom transformers import AutoTokenizer"
    loading = {
        "library": "peft" if adapter else "transformers",
        "imports": imports,
        "loader": loader,
    }
    return loading | {"tag": tag, "kind": kind, "does": does}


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
    corpus, parent = record.corpus, record.parent
    sources = map(_public, corpus.get("sources") or config.data.sources)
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
        _verbatim("\n".join(name.replace("\n", r"\n") for name in sources)),
    ]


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
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text}\n{fence}"
