"""Importing a model from Hugging Face's format, without torch."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from safetensors import SafetensorError, safe_open

from lm.config.model import ModelConfig
from lm.errors import UserError, log
from lm.exchange.hf import bidirectional, marian
from lm.exchange.hf.architecture import LOGITS_BIAS, Architecture
from lm.exchange.hf.config_json import read_config as read_config
from lm.exchange.hf.families import BERT, MARIAN, XLNET, architecture_of
from lm.files import read_json
from lm.model.parameters import parameter_shapes
from lm.network import hub
from lm.runs.placement import Placement
from lm.runtime import hosts

WEIGHTS, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
HEAD = "lm_head.weight"
NamedTensors = dict[str, Any]
Tensors = Iterator[tuple[str, Float[np.ndarray, "..."]]]

# Old versions of Transformers stored these, and now it computes them, as we do.
_BUFFERS = ("rotary_emb.inv_freq", "embeddings.position_ids", "embeddings.token_type_ids")
# The parts that Transformers' and TRL's other classes add, which no next-token logit reads.
_OTHER_TASKS = re.compile(
    r"(score|classifier|qa_outputs|multiple_choice_head|v_head|value_head)\..+"
    r"|h\.\d+\.(crossattention|ln_cross_attn)\..+"
)


def may_hide_a_head(config: ModelConfig) -> bool:
    return config.tied_head and config.is_causal and not (config.encoder_layers or config.labels)


def with_stored_head(folder: Path, config: ModelConfig) -> ModelConfig:
    """As in Transformers, a stored head that differs from the embedding is not tied to it."""
    if not may_hide_a_head(config):
        return config
    with suppress(UserError):  # What is wrong with the weights is said when they are read.
        if (head := _tensor(folder, HEAD)) is not None:
            architecture = architecture_of(config)
            name = next(f"{k}.weight" for k, v in architecture.outer.items() if v == "tokens")
            tables = (_tensor(folder, prefix + name) for prefix in (architecture.prefix, ""))
            if any(table is not None and not np.array_equal(table, head) for table in tables):
                return config.model_copy(update={"tied_head": False})
    return config


def read_weights(
    folder: Path, config: ModelConfig, placement: Placement | None = None
) -> NamedTensors:
    """Float32 parameters under our names, each checked against the shape that `config` implies.

    With a placement, which all hosts must give, each is sharded before the next is read.
    """
    if placement is None:
        return dict(_parameters(folder, config, _tensors(folder)))
    with hosts.together():
        parameters = _parameters(folder, config, _tensors(folder, one_by_one=True))
        placed = {name: placement.place(name, array) for name, array in parameters}
    return placement.fit(placed)


def _parameters(folder: Path, config: ModelConfig, tensors: Tensors) -> Tensors:
    architecture, shapes = architecture_of(config), parameter_shapes(config)
    names, is_marian = _names_read(config), architecture is MARIAN
    first: dict[str, str] = {}  # by parameter, the tensor that gave it
    unused: set[str] = set()
    for name, tensor in tensors:
        bare = _bare_name(name, architecture)
        if (ours := names.get(bare)) is None:
            if other := _other_task(bare, config):
                unused.add(other)
                continue
            raise UserError(f"{folder} has the tensor {name}, which its config does not explain.")
        if not ours:
            if bare.endswith("embed_positions.weight") and not marian.are_sinusoids(tensor):
                raise UserError(f"In {folder}, {name} is not the sinusoids, which lm computes.")
            continue
        if tensor.dtype.name not in ("float64", "float32", "float16", "bfloat16"):
            raise UserError(f"In {folder}, {name} is {tensor.dtype}; lm reads plain floats.")
        flip = architecture.transposed and ours[0].endswith(".kernel")
        tensor = tensor.ravel() if bare == LOGITS_BIAS else tensor
        tensor = bidirectional.from_xlnet(ours[0], tensor) if architecture is XLNET else tensor
        parts = np.array_split(tensor.T if flip else tensor, len(ours), axis=-1)
        for part, array in zip(ours, parts, strict=True):
            part = part if part in shapes else "tokens.embedding"  # A tied head is that table.
            if array.shape != shapes[part]:
                raise UserError(
                    f"In {folder}, {part} is {array.shape}; its config needs {shapes[part]}."
                )
            if part not in first:
                array = np.asarray(array, "f4")
                yield part, marian.reordered(part, array, back=True) if is_marian else array
                first[part] = name
            elif not np.array_equal(array, next(_tensors(folder, only=first[part]))[1]):
                if is_marian or not config.is_causal:
                    raise UserError(
                        f"In {folder}, {name} is not {first[part]}; lm needs it shared."
                    )
                raise UserError(
                    f"{folder} sets tie_word_embeddings, yet its lm_head is its own. Repeat the "
                    "command: now that the weights are here, it is read as untied."
                )
    if is_marian and first.setdefault("head_bias", "") == "":  # Transformers takes it to be 0.
        yield "head_bias", np.zeros(shapes["head_bias"], "f4")
    for name in shapes:
        if name not in first:
            raise UserError(f"In {folder}, {name} is missing; its config needs {shapes[name]}.")
    if unused := unused - {"pooler", *["cls"] * config.predicts_tokens}:  # Most BERTs have those.
        log.info("Left out of %s, as no logit needs it: %s.", folder, ", ".join(sorted(unused)))


def read_spare_tensors(folder: Path, config: ModelConfig) -> NamedTensors:
    """Those of other tasks' heads, which `read_weights` passes over, without the body's prefix."""
    architecture, names = architecture_of(config), _names_read(config)
    tensors = ((_bare_name(name, architecture), tensor) for name, tensor in _tensors(folder))
    return {name: np.array(tensor, "f4") for name, tensor in tensors if name not in names}


def _names_read(config: ModelConfig) -> dict[str, list[str]]:
    """For each tensor of this model, the parameters that it holds. A buffer holds none."""
    known = set(parameter_shapes(config))
    if config.is_causal or config.predicts_tokens:
        known.add("head.embedding")
    names = architecture_of(config).tensor_names(config)
    held = {name: parts for name, parts in names.items() if known.issuperset(parts)}
    return held | {buffer: [] for buffer in _BUFFERS}


def _bare_name(tensor: str, architecture: Architecture) -> str:
    bare = tensor.removeprefix(architecture.prefix)
    return bidirectional.current_name(bare) if architecture is BERT else bare


def _other_task(tensor: str, config: ModelConfig) -> str | None:
    """The name of the head that a tensor belongs to, if it is one that no logit of ours reads."""
    found = (_OTHER_TASKS if config.is_causal else bidirectional.OTHER_TASKS).fullmatch(tensor)
    return next(filter(None, found.groups()), None) if found else None


def read_pooler(folder: Path, config: ModelConfig) -> NamedTensors:
    """Pretraining may have left a BERT with one, which a classifier then starts from."""
    found, width = {}, config.width
    for theirs, ours in BERT.others.items() if config.family == "masked" else ():
        for name in (theirs, BERT.prefix + theirs):
            tensor = _tensor(folder, name)
            if tensor is not None and tensor.shape == (width,) * (1 + ours.endswith("kernel")):
                found[ours] = np.asarray(tensor, "f4").T
    return found


def download_weights(name: str) -> Path:
    folder = hub.model_files(name, [WEIGHTS, SHARD_INDEX])
    for file_name in _weight_files(folder):
        folder = hub.model_files(name, [file_name])
    return folder


def weight_paths(folder: Path) -> list[Path]:
    return [folder / name for name in _weight_files(folder)]


def weights_with_head(name: str) -> Path | None:
    """A hub model's weights if they are at hand, or if only they can tell whether it is tied."""
    if folder := hub.cached(name, WEIGHTS) or hub.cached(name, SHARD_INDEX):
        return folder
    return download_weights(name) if HEAD in hub.tensor_names(name) else None


def _tensor(folder: Path, name: str) -> Float[np.ndarray, "..."] | None:
    return next((tensor for _, tensor in _tensors(folder, only=name)), None)


def _tensors(folder: Path, *, one_by_one: bool = False, only: str | None = None) -> Tensors:
    """What is read from a mapped file stays in memory, so `one_by_one` maps it anew for each."""
    for file_name in _weight_files(folder):
        if not (path := folder / file_name).exists():
            raise UserError(f"{path} is missing. lm reads safetensors only, and never unpickles.")
        try:
            with safe_open(path, framework="numpy") as file:  # which checks the header
                names = [name for name in file.keys() if only in (None, name)]  # noqa: SIM118
            for together in [[name] for name in names] if one_by_one else [names]:
                with safe_open(path, framework="numpy") as file:
                    views = _float32_views(path)
                    for name in together:
                        yield name, views[name] if name in views else file.get_tensor(name)
        except (SafetensorError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged, or has an unknown type ({error}).") from None


def _weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS).exists() or not (folder / SHARD_INDEX).exists():
        return [WEIGHTS]
    index = read_json(folder / SHARD_INDEX)
    places = index.get("weight_map") if isinstance(index, dict) else None
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise UserError(f"{folder / SHARD_INDEX} should map tensors to files in its own folder.")
    return names


def _float32_views(path: Path) -> NamedTensors:
    """safetensors would copy each tensor, and the device then copies it again."""
    raw = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int(raw[:8].view("<u8")[0])
    return {
        name: raw[start:][slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for name, entry in json.loads(raw[8:start].tobytes()).items()
        if name != "__metadata__" and entry["dtype"] == "F32"
    }
