"""Exporting a model as a folder that stock Transformers opens."""

import glob
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from safetensors.numpy import save_file

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.exchange.hf import bidirectional, marian
from lm.exchange.hf.architecture import LOGITS_BIAS, Architecture
from lm.exchange.hf.common_keys import ACTIVATIONS, labels_record
from lm.exchange.hf.config_json import rope_scaling_record
from lm.exchange.hf.families import BERT, GPT2, LLAMA, MARIAN, QWEN2, QWEN3, XLNET, architecture_of
from lm.exchange.hf.model_folder import Extras
from lm.exchange.hf.template_file import write_template
from lm.exchange.models import StoredModel, find_model
from lm.files import write_json, write_text
from lm.model.decoder import Decoder
from lm.model.encoder import EncoderDecoder
from lm.model.masks import Mask
from lm.model.parameters import assemble, parameter_shapes
from lm.runs.checkpoints import Arrays
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.bpe import BpeTokenizer
from lm.tokenizer.export import is_qwens, named_tokens, reads_back_as, write_huggingface_tokenizer
from lm.tokenizer.imported import ImportedTokenizer

_WRITTEN_LAST = ("config.json", "adapter_config.json")  # by which a folder is known as a model
_SPARE_IN_THE_BODY = ("pooler.", "h.")  # BERT's pooler, and GPT-2's cross-attention


def exportable_as(config: ModelConfig, tokenizer: Tokenizer | None = None) -> Architecture:
    """`tokenizer` is the one that goes in the same folder."""
    architecture = architecture_of(config)
    if architecture is QWEN2 and tokenizer and not is_qwens(tokenizer):
        architecture = LLAMA  # AutoTokenizer splits text as Qwen does for every `qwen2` model.
    needs = {key: (getattr(config, key), value) for key, value in architecture.layout.items()}
    if architecture in (MARIAN, BERT, XLNET) and config.activation not in ACTIVATIONS:
        needs["activation"] = (config.activation, "relu" if config.is_causal else "gelu_erf")
    if architecture is BERT and not config.token_types:
        needs["token_types"] = (0, 2)
    if architecture is XLNET:
        needs["qkv_bias"] = (config.has_qkv_bias, False)
    if architecture in (GPT2, MARIAN, BERT, XLNET):
        needs["kv_heads"] = (config.key_heads, config.heads)
        needs["head_size"] = (config.head_width, config.width / config.heads)
    elif architecture is LLAMA and config.width % config.heads:
        needs["heads"] = (config.heads, "a divisor of model.width")
    elif architecture is QWEN3:
        needs["bias" if config.mlp_bias is None else "mlp_bias"] = (config.has_mlp_bias, False)
    if unmet := {key: pair for key, pair in needs.items() if pair[0] != pair[1]}:
        layout = (config.positions, config.norm_position, config.encoder_layers)
        is_2017 = layout == ("sinusoidal", "post", 0)
        raise UserError(
            f"No stock architecture has {'the transformer-2017' if is_2017 else 'this'} layout, so "
            f"it cannot be exported. The nearest, {architecture.class_name}, has: "
            + "; ".join(
                f"{need} in place of model.{key}={has}".lower()
                for key, (has, need) in unmet.items()
            )
            + ". The run still works in lm."
        )
    return architecture


def check_destination(folder: Path) -> None:
    """It also removes the hidden folder of an export to there that was killed."""
    full = folder.resolve()
    for leftover in full.parent.glob(f".{glob.escape(full.name)}.unfinished-{'[0-9a-f]' * 6}"):
        shutil.rmtree(leftover, ignore_errors=True)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not empty. Choose a new folder, or remove it.")


def write_export(model: StoredModel, parameters: Arrays, card: str, folder: Path) -> None:
    """`folder` appears only once the model has been read back from it unchanged."""
    with appearing_whole(folder, card) as unfinished:
        write_prompting(model, unfinished)
        extras = model.read_extras()
        _write(*fold_embedding_norm(model.config, parameters), model.tokenizer, extras, unfinished)
        for name, path in extras.files.items():
            (unfinished / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, unfinished / name)
        _check(model.config, parameters, model.tokenizer, unfinished)


def write_prompting(model: StoredModel, folder: Path) -> None:
    """What puts a text to the model and ends its answer: the tokenizer, template and end ids."""
    config, tokenizer = model.config, model.tokenizer
    write_huggingface_tokenizer(tokenizer, folder, config)
    if model.template:
        write_template(model.template, folder)
    if config.is_causal and not config.labels:
        generation = _special_ids(config, tokenizer)
        if config.encoder_layers:
            generation["decoder_start_token_id"] = config.first_input(tokenizer.eos)
            generation["max_length"] = config.context + 1
        write_json(folder / "generation_config.json", generation | model.generation.passed_on())


@contextmanager
def appearing_whole(folder: Path, card: str) -> Iterator[Path]:
    folder = folder.resolve()
    unfinished = folder.with_name(f".{folder.name}.unfinished-{uuid.uuid4().hex[:6]}")
    unfinished.mkdir(parents=True)
    try:
        write_text(unfinished / "README.md", card)
        yield unfinished
        if folder.exists():  # It may be someone's working folder, or a mount, so it stays.
            for path in sorted(unfinished.iterdir(), key=lambda p: p.name in _WRITTEN_LAST):
                shutil.move(path, folder)
        else:
            shutil.move(unfinished, folder)  # which copies, where a folder cannot be renamed
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def fold_embedding_norm(config: ModelConfig, parameters: Arrays) -> tuple[ModelConfig, Arrays]:
    """No stock model has that norm, but it acts on each row alone, so the table can hold it."""
    if not config.embedding_norm:
        return config, parameters
    table = parameters["tokens.embedding"]
    lengths = np.sqrt(np.square(table).mean(axis=1, keepdims=True) + config.norm_eps)
    folded = {
        "head.embedding": table,  # where the head was tied
        **parameters,
        "tokens.embedding": table / lengths * parameters["embedding_norm.scale"],
    }
    return config.model_copy(update={"embedding_norm": False, "tied_head": False}), folded


def _write(
    config: ModelConfig, parameters: Arrays, tokenizer: Tokenizer, extras: Extras, folder: Path
) -> None:
    architecture, rows = exportable_as(config, tokenizer), exported_ids(config, tokenizer)
    rows += config.family == "masked" and rows == tokenizer.mask_id < (config.vocab_size or 0)
    # Transformers would sample padding ids, so they go. Its GPT-2 has biases, so none are zeros.
    stock = config.model_copy(
        update={
            "vocab_size": rows,
            "bias": config.bias or config.has_qkv_bias,
            "qkv_bias": None,
            "mlp_bias": config.has_mlp_bias if config.positions == "rotary" else None,
            **architecture.biases,
            "kv_heads": config.key_heads,
            "head_size": config.head_width,
            "hidden": config.hidden_width,
            "start_id": config.first_input(tokenizer.eos),
        }
    )
    ours = {
        name: parameters[name][: shape[0]] if name in parameters else np.zeros(shape, np.float32)
        for name, shape in parameter_shapes(stock).items()
    }
    tensors = {}
    if architecture is MARIAN:
        tensors[LOGITS_BIAS] = ours.pop("head_bias")[None]
        ours = {name: marian.reordered(name, weight) for name, weight in ours.items()}
    if architecture is BERT and config.predicts_tokens:
        ours = bidirectional.with_mask_row(ours, tokenizer.vocab_size)
    for name, parts in architecture.tensor_names(stock).items():
        if parts and parts[0] in ours:  # Each is stored once, under its first name.
            joined = np.concatenate([ours.pop(part) for part in parts], axis=-1)
            flip = architecture.transposed and parts[0].endswith(".kernel")
            tensor = joined.T if flip else joined
            if architecture is XLNET:
                tensor = bidirectional.to_xlnet(parts[0], tensor, config.heads)
            tensors[architecture.full_name(name, config)] = tensor
    record = _config_record(stock, architecture, tokenizer)
    _add_extras(extras, architecture, record, tensors)
    save_tensors(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", record)
    shutil.copymode(folder / "config.json", folder / "model.safetensors")


def _special_ids(config: ModelConfig, tokenizer: Tokenizer) -> dict[str, Any]:
    named, ends = named_tokens(tokenizer), tokenizer.metadata.ends
    # Generation feeds the pad id to the model, so it must have an embedding.
    has_pad = named["pad_token"] < exported_ids(config, tokenizer)
    return {
        "bos_token_id": named.get("bos_token", (*tokenizer.prefix, tokenizer.end_of_text)[0]),
        "eos_token_id": list(ends) if len(ends) > 1 else tokenizer.eos,
        "pad_token_id": named["pad_token"] if has_pad else tokenizer.eos,
    }


def _config_record(
    config: ModelConfig, architecture: Architecture, tokenizer: Tokenizer
) -> dict[str, Any]:
    ids = _special_ids(config, tokenizer)
    pad = ids.pop("pad_token_id")
    record: dict[str, Any] = {
        "model_type": architecture.model_type,
        "architectures": [architecture.class_for(config)],
        "dtype": "float32",
        **{theirs: getattr(config, key) for key, (theirs, _) in architecture.sizes.items()},
        **{key: values[0] for key, values in architecture.only.items()},
    }
    if architecture is GPT2:
        record |= {f"{place}_pdrop": config.dropout for place in ("embd", "resid")}
        record["attn_pdrop"] = config.attention_dropout_rate
        record["n_ctx"] = config.context  # llama.cpp's converter reads this older name.
    if config.rope_scaling != "none":
        record["rope_scaling"] = rope_scaling_record(config)
    if architecture is MARIAN:
        record |= marian.settings_record(config, pad)
    if config.labels:  # A causal one finds the end of a text by its padding.
        record |= labels_record(config) | {"pad_token_id": pad}
    if not config.is_causal:
        record |= bidirectional.settings_record(config)
        # BERT would never train the pad id's embedding, which must then be for nothing else.
        ids = dict.fromkeys(ids) | {"pad_token_id": None if pad == tokenizer.eos else pad}
    return record | ids


def _add_extras(
    extras: Extras,
    architecture: Architecture,
    record: dict[str, Any],
    tensors: dict[str, np.ndarray],
) -> None:
    """A model that came with another task's head keeps it, and the class that runs it."""
    [ours], [theirs, *_] = record["architectures"], extras.config_keys.get("architectures") or [""]
    keeps_class = extras.tensors and str(theirs).startswith(architecture.stem)
    name, body = theirs if keeps_class else ours, f"{architecture.stem}Model"
    record |= {**extras.config_keys, "architectures": [name]}
    prefix = "" if name == body else architecture.prefix
    for key in list(tensors) if ours == body else ():
        tensors[prefix + key] = tensors.pop(key)
    for key, tensor in extras.tensors.items():
        tensors[prefix + key if key.startswith(_SPARE_IN_THE_BODY) else key] = tensor


def save_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    for name, tensor in tensors.items():  # safetensors would write a transposed view as it lies.
        tensors[name] = np.ascontiguousarray(tensor)
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except Exception as error:  # It has its own type for a full disk.
        raise UserError(f"Could not write the weights in {path.parent.parent} ({error}).") from None


def exported_ids(config: ModelConfig, tokenizer: Tokenizer) -> int:
    """The ids that have both a token and an embedding."""
    return min(tokenizer.vocab_size, config.vocab_size or tokenizer.vocab_size)


@jax.jit
def _logits(model: Decoder, ids: Int[Array, "1 time"]) -> Float[Array, "time logits"]:
    source = model.encode(ids) if isinstance(model, EncoderDecoder) else None
    x = model.transform(ids, Mask(model.config.is_causal), source=source)
    return model.classifier(model.final_hidden(x)) if model.classifier else model.unembed(x)


def _check(config: ModelConfig, parameters: Arrays, tokenizer: Tokenizer, folder: Path) -> None:
    copy, rows = find_model(folder), exported_ids(config, tokenizer)
    ids = np.random.default_rng(0).integers(rows, size=(1, min(16, config.context)))
    with jax.default_matmul_precision("highest"):
        before, after = (
            np.asarray(_logits(assemble(c, p), ids))[..., :rows]
            for c, p in ((config, parameters), (copy.config, copy.read_parameters()))
        )
    if isinstance(tokenizer, BpeTokenizer | ImportedTokenizer) and not config.is_causal:
        tokenizer = replace(tokenizer, prefix=())  # Only a causal model's texts start with it.
    is_same = (
        reads_back_as(copy.tokenizer, tokenizer) and copy.tokenizer.end_ids == tokenizer.end_ids
    )
    if not (is_same and np.allclose(before, after, rtol=1e-4, atol=1e-4)):
        part = "logits" if is_same else "tokenizer"
        raise UserError(f"The export did not give back the same {part}, so nothing was written.")
