"""Bringing what earlier releases stored up to today's formats.

Each function takes a record as it was read, after any checksum, and returns it in the newest
format. None touches a file, so a read-only folder opens too. A value of the wrong type is passed
on, for the validation that follows to name.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lm.files import digest

Json = dict[str, Any]

# Stands for the preset of a run that did not record its command.
UNKNOWN_PRESET = "(unknown)"

# What a setting was in a run of format 1 that does not name it. Today's defaults may differ, so
# these values never change. A new setting gets the value that gives the earlier behaviour.
_SETTINGS_OF_FORMAT_1: dict[str, Json] = {
    "dial": {
        "depth": None,
        "minutes": None,
        "budget": None,
        "price": None,
        "flops": None,
        "tokens": None,
        "fastest": False,
    },
    "model": {
        "family": "causal",
        "layers": 12,
        "encoder_layers": 0,
        "start_id": None,
        "width": 768,
        "heads": 12,
        "kv_heads": None,
        "head_size": None,
        "hidden": None,
        "context": 1024,
        "vocab_size": None,
        "similarity": "scaled_dot",
        "positions": "learned",
        "token_types": 0,
        "rotary_fraction": 1.0,
        "rope_theta": 10000.0,
        "rope_scaling": "none",
        "rope_factor": 1.0,
        "rope_original_context": None,
        "rope_low_freq_factor": 1.0,
        "rope_high_freq_factor": 4.0,
        "rope_beta_slow": 1.0,
        "rope_beta_fast": 32.0,
        "rope_truncate": True,
        "rope_attention_factor": None,
        "norm": "layer",
        "norm_position": "pre",
        "parallel_block": False,
        "norm_eps": 1e-05,
        "qk_norm": False,
        "value_embeddings": False,
        "mask": "none",
        "feed_forward": "mlp",
        "activation": "gelu",
        "bias": True,
        "qkv_bias": None,
        "mlp_bias": None,
        "tied_head": True,
        "head_bias": False,
        "head_transform": False,
        "lm_head": True,
        "labels": [],
        "scale_embeddings": False,
        "embedding_norm": False,
        "input_norm": False,
        "zero_init": False,
        "head_std": None,
        "neighbour_init": None,
        "dropout": 0.0,
        "attention_dropout": None,
    },
    "data": {
        "sources": [],
        "tokenizer": "bpe:4096",
        "val": [],
        "max_tokens": None,
        "column": None,
        "encoding": None,
        "split_on": None,
        "exclude": [],
        "skip_broken": False,
        "template": None,
        "extract": False,
        "prompt": None,
        "answer": None,
        "pairs": None,
        "val_pairs": None,
        "answers_only": False,
        "ignore_columns": [],
        "second_column": None,
        "label": None,
        "weights": [],
        "text": [],
        "text_weights": [],
    },
    "train": {
        "objective": "causal",
        "steps": 1000,
        "epochs": None,
        "min_steps": 0,
        "batch_size": 16,
        "sequence_length": None,
        "isolate_documents": False,
        "predicted_share": 0.15,
        "row_examples": None,
        "row_length": None,
        "init": None,
        "seed": 0,
        "precision": "auto",
        "deterministic": False,
        "microbatches": None,
        "memory_gb": None,
        "remat": None,
        "scan": None,
        "attention": "auto",
        "loss_chunks": None,
        "z_loss": 0.0,
        "label_smoothing": 0.0,
        "patience": 0,
        "new_text": False,
        "eval_every": 250,
        "eval_tokens": 32768,
        "final_eval_tokens": 2097152,
        "sample_prompt": "",
    },
    "optimizer": {
        "name": "adamw",
        "learning_rate": 0.0006,
        "embedding_multiplier": 1.0,
        "vector_multiplier": 1.0,
        "lora_multiplier": 10.0,
        "fast_tokens": [],
        "beta1": 0.9,
        "beta2": 0.95,
        "epsilon": 1e-08,
        "muon_learning_rate": 0.02,
        "muon_momentum": 0.9,
        "muon_low_momentum": None,
        "muon_cautious_decay": False,
        "muon_steps": 5,
        "weight_decay": 0.1,
        "clip_norm": 1.0,
        "schedule": "cosine",
        "warmup_steps": 0,
        "decay_fraction": 0.6,
        "decay_steps": None,
        "final_fraction": 0.0,
    },
    "lora": {
        "rank": 0,
        "alpha": 16.0,
        "targets": ["query", "key", "value", "output", "gate", "up", "down"],
        "tokens": [],
    },
    "checkpoint": {"every": 250, "minutes": 15.0, "keep": 2, "keep_best": True},
    "parallel": {
        "mode": "pmap",
        "shard_optimizer": False,
        "fsdp": None,
        "tensor": 1,
        "heartbeat_seconds": 60,
    },
    "log": {
        "tensorboard": False,
        "wandb": None,
        "profile": False,
        "layers": False,
        "sample_every": 0,
        "tasks": [],
        "tasks_every": 1000,
        "tasks_limit": 200,
        "data_dir": None,
    },
}


def run(record: Json, tokenizer_fingerprint: Callable[[], str]) -> Json:
    """A run's config.json. The first releases did not record which tokenizer is beside it."""
    if record["format_version"] == 1:
        record = _run_with_settings(_run_with_identity(record, tokenizer_fingerprint))
        record = record | {"format_version": 2, "earlier": []}
    return record


def _run_with_identity(record: Json, tokenizer_fingerprint: Callable[[], str]) -> Json:
    if record.get("id") is not None:
        return record
    return record | {
        "id": digest(record)[:32],  # the same at each opening, until a resume stores it
        "tokenizer": tokenizer_fingerprint(),
        "has_saved": True,  # It may have, so it is never started again in place.
        "id_since": _table(record.get("train")).get("steps", 1000),
    }


def _run_with_settings(record: Json) -> Json:
    sections = {
        name: _filled(record.get(name, {}), defaults)
        for name, defaults in _SETTINGS_OF_FORMAT_1.items()
    }
    reader = _table(sections["data"]).pop("recipe", 1)
    request = record.get("request") or {"preset": UNKNOWN_PRESET, "keys": []}
    if isinstance(keys := _table(request).get("keys"), list):
        request = request | {"keys": [key for key in keys if key != "data.recipe"]}
    corpus = _filled(record.get("corpus", {}), {"reader": reader})
    if "train_tokens" in _table(corpus) and not corpus.get("by_source"):
        sizes = corpus["train_tokens"], corpus.get("validation_tokens")
        corpus["by_source"] = [_one_source(corpus.get("sources"), *sizes)]
    absent: Json = {"parent": None, "base": None, "starts": []}
    return absent | record | sections | {"request": request, "corpus": corpus}


def checkpoint(record: Json) -> Json:
    """A checkpoint's lm-checkpoint.json."""
    if record["format_version"] == 1:
        facts = {"identity": "anonymous", "hosts": 1, "checksums_of": "arrays"}
        return record | facts | {"format_version": 3}
    if record["format_version"] == 2:
        identity = _filled(record.get("identity"), {"base": None})
        if "model" in _table(identity):
            identity["model"] = _filled(identity["model"], _SETTINGS_OF_FORMAT_1["model"])
        return record | {"format_version": 3, "identity": identity, "checksums_of": "files"}
    return record


def may_be_an_uncopied_base(checkpoint: Json) -> bool:
    """Of a manifest as it is stored. LoRA runs keep a copy of their base only since format 3."""
    return bool(checkpoint["format_version"] < 3)


def store(record: Json) -> Json:
    """A store's lm-store.json. Formats 2 and 3 only added keys, for examples and for labels."""
    record = _format_of_store(record.get("template")) | record
    if record["format_version"] > 3:
        return record
    absent: Json = {"sources": [], "template": None, "train_marks": [], "validation_marks": []}
    record = absent | record | {"format_version": 4, "reader": 2}
    if not record.get("by_source"):  # The first reader split all its sources together.
        sizes = _tokens_in(record.get("train")), _tokens_in(record.get("validation"))
        record |= {"reader": 1, "by_source": [_one_source(record["sources"], *sizes)]}
    return record


def _format_of_store(template: object) -> Json:
    """For one that does not name its example format."""
    if template is None:
        return {"example_format": "text", "contents": "documents"}
    kind = "labels" if _table(template).get("labels") else "answers"
    return {"example_format": kind, "contents": kind}


def tokenizer(record: Json) -> Json:
    """An lm-tokenizer.json. Format 2 added the kind `wordpiece`, which 3 keeps as its file."""
    if record.get("kind") == "wordpiece" and record["format_version"] < 3:
        with suppress(LookupError, TypeError):
            record = _wordpiece_as_a_file(record)
    return record | {"format_version": 3}


def _wordpiece_as_a_file(record: Json) -> Json:
    options = {"lowercase": True, "strip_accents": None, "handle_chinese_chars": True}
    record = {"added": []} | options | record
    options = {name: record[name] for name in options}
    tokens, named, words = record["tokens"], record["named"], set(record["added"])
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip"), False)
    file = {
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": i not in words, "normalized": i in words}
            | flags
            for i in sorted({*record["special"], *words})
        ],
        "normalizer": {"type": "BertNormalizer", "clean_text": True} | options,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "vocab": {spelling: i for i, spelling in enumerate(tokens) if i not in words},
            "unk_token": tokens[named["unk_token"]],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }
    return {
        "file": json.dumps(file),
        "changes": {},
        "settings": {},
        "end_of_text": named["sep_token"],
        "named": named,
        "not_special": record["added"],
        "known_as": digest({key: record[key] for key in record if key != "format_version"}),
    }


def result(entry: Json) -> Json:
    """An entry of results.json. The first releases knew a checkpoint only by its path."""
    source = str(_table(entry.get("protocol")).get("model_source"))
    found = re.search(r"([^/]+)/checkpoints/(\d{1,18})/*$", source)
    if "checkpoint" in entry or not found:
        return entry
    return entry | {"checkpoint": {"run": found[1], "step": int(found[2]), "run_id": None}}


def _one_source(names: object, train_tokens: object, validation_tokens: object) -> Json:
    name = ", ".join(map(str, names)) if isinstance(names, list) else ""
    return {"name": name, "train_tokens": train_tokens, "validation_tokens": validation_tokens}


def _tokens_in(spans: object) -> int:
    counts = [_table(span).get("tokens") for span in spans] if isinstance(spans, list) else []
    return sum(count for count in counts if isinstance(count, int) and count > 0)


def _filled(value: Any, defaults: Json) -> Any:
    """A copy of a table, with the keys that it lacks."""
    return defaults | value if isinstance(value, dict) else value


def _table(value: object) -> Json:
    return value if isinstance(value, dict) else {}
