"""Reading a model's weights from safetensors files, without torch. Its family names them."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lm.config.model import ModelConfig
from lm.errors import UserError, log
from lm.exchange.hf.config_json import read_family
from lm.exchange.hf.families.base import HfFamily, Weight
from lm.files import read_json
from lm.model.parameters import parameter_shapes
from lm.network import hub
from lm.runs.placement import Placement
from lm.runtime import hosts

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
NamedTensors = dict[str, Any]
Tensors = Iterator[tuple[str, Weight]]

_TOKENS = "tokens.embedding"
_HEAD = "head.embedding"
_FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
_HEADER_SIZE_BYTES = 8  # A safetensors file starts with the size of its header.


def with_stored_head(folder: Path, hub_name: str | None, config: ModelConfig) -> ModelConfig:
    """As in Transformers, a stored head that differs from the embedding is not tied to it."""
    family = read_family(folder)
    if not family.may_hide_a_head(config):
        return config
    head_names = family.names_of(_HEAD, config)
    weights = _weights_with_head(hub_name, head_names) if hub_name else folder
    if weights is None:
        return config
    [table_name] = family.names_of(_TOKENS, config)
    with suppress(UserError):  # What is wrong with the weights is said when they are read.
        if (head := _tensor(weights, *head_names)) is not None:
            table = _tensor(weights, family.prefix + table_name, table_name)
            if table is not None and not np.array_equal(table, head):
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
    family = read_family(folder)
    shapes = parameter_shapes(config)
    sources: dict[str, str] = {}  # by parameter, the tensor that gave it
    for name, tensor, held in _tensors_with_parameters(folder, family, config, tensors):
        if held == [_HEAD] and _HEAD not in shapes:  # A tied head is the embedding.
            held = [_TOKENS]
        if held[0] in sources:
            _check_copy(folder, family, config, name, tensor, sources[held[0]])
            continue
        for parameter, array in zip(held, family.from_tensor(tensor, held, config), strict=True):
            if array.shape != shapes[parameter]:
                raise UserError(
                    f"In {folder}, {parameter} is {array.shape}; its config needs "
                    f"{shapes[parameter]}."
                )
            sources[parameter] = name
            yield parameter, np.asarray(array, "f4")
    for parameter, shape in shapes.items():
        if parameter in sources:
            continue
        if parameter not in family.zero_if_missing:
            raise UserError(f"In {folder}, {parameter} is missing; its config needs {shape}.")
        yield parameter, np.zeros(shape, "f4")


def _tensors_with_parameters(
    folder: Path, family: HfFamily, config: ModelConfig, tensors: Tensors
) -> Iterator[tuple[str, Weight, list[str]]]:
    """Each with the parameters that it holds. Buffers and other tasks' heads are passed over."""
    names = _names_read(family, config)
    spare_parts: set[str] = set()
    for name, tensor in tensors:
        bare_name = family.bare_name(name)
        if bare_name not in names:
            if (found := family.other_tasks.fullmatch(bare_name)) is None:
                raise UserError(
                    f"{folder} has the tensor {name}, which its config does not explain."
                )
            spare_parts.update(part for part in found.groups() if part)
        elif not names[bare_name]:
            family.check_buffer(name, tensor, folder)
        elif tensor.dtype.name not in _FLOAT_TYPES:
            raise UserError(f"In {folder}, {name} is {tensor.dtype}; lm reads plain floats.")
        else:
            yield name, tensor, names[bare_name]
    if unusual := spare_parts - family.usual_spare_parts(config):
        log.info("Left out of %s, as no logit needs it: %s.", folder, ", ".join(sorted(unusual)))


def _check_copy(
    folder: Path, family: HfFamily, config: ModelConfig, name: str, tensor: Weight, original: str
) -> None:
    """Two tensors that hold one parameter must be equal."""
    first = _tensor(folder, original)
    if first is not None and np.array_equal(tensor, first):
        return
    if family.may_hide_a_head(config):
        raise UserError(
            f"{folder} sets tie_word_embeddings, yet its lm_head is its own. Repeat the "
            "command: now that the weights are here, it is read as untied."
        )
    raise UserError(f"In {folder}, {name} is not {original}; lm needs it shared.")


def _names_read(family: HfFamily, config: ModelConfig) -> dict[str, list[str]]:
    """For each tensor of this model, the parameters that it holds. A buffer holds none."""
    known = set(parameter_shapes(config))
    if family.reads_head(config):
        known.add(_HEAD)
    names = family.tensor_names(config)
    return {name: held for name, held in names.items() if known.issuperset(held)}


def read_spare_tensors(folder: Path, config: ModelConfig) -> NamedTensors:
    """Those of other tasks' heads, which `read_weights` passes over, without the body's prefix."""
    family = read_family(folder)
    names = _names_read(family, config)
    tensors = ((family.bare_name(name), tensor) for name, tensor in _tensors(folder))
    return {name: np.array(tensor, "f4") for name, tensor in tensors if name not in names}


def read_pooler(folder: Path, config: ModelConfig) -> NamedTensors:
    """Pretraining may have left a model with one, which a classifier then starts from."""
    family = read_family(folder)
    found = {}
    for name, parameter in family.pooler.items():
        tensor = _tensor(folder, name, family.prefix + name)
        shape = (config.width, config.width) if parameter.endswith("kernel") else (config.width,)
        if tensor is not None and tensor.shape == shape:
            [found[parameter]] = family.from_tensor(np.asarray(tensor, "f4"), [parameter], config)
    return found


def download_weights(name: str) -> Path:
    folder = hub.model_files(name, [WEIGHTS, SHARD_INDEX])
    for file_name in _weight_files(folder):
        folder = hub.model_files(name, [file_name])
    return folder


def weight_paths(folder: Path) -> list[Path]:
    return [folder / name for name in _weight_files(folder)]


def _weights_with_head(name: str, head_names: Collection[str]) -> Path | None:
    """A hub model's weights if they are at hand, or if only they can tell whether it is tied."""
    if folder := hub.cached(name, WEIGHTS) or hub.cached(name, SHARD_INDEX):
        return folder
    return download_weights(name) if hub.tensor_names(name).intersection(head_names) else None


def _tensor(folder: Path, *names: str) -> Weight | None:
    """The first that is stored under any of these names."""
    return next((tensor for _, tensor in _tensors(folder, only=names)), None)


def _tensors(folder: Path, *, one_by_one: bool = False, only: Collection[str] = ()) -> Tensors:
    """What is read from a mapped file stays in memory, so `one_by_one` maps it anew for each."""
    for file_name in _weight_files(folder):
        if not (path := folder / file_name).exists():
            raise UserError(f"{path} is missing. lm reads safetensors only, and never unpickles.")
        try:
            with safe_open(path, framework="numpy") as file:  # which checks the header
                stored = file.keys()
            names = [name for name in stored if name in only] if only else stored
            groups = [[name] for name in names] if one_by_one else [names]
            for group in groups:
                with safe_open(path, framework="numpy") as file:
                    views = _float32_views(path)
                    for name in group:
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
    start = _HEADER_SIZE_BYTES + int(raw[:_HEADER_SIZE_BYTES].view("<u8")[0])
    header = json.loads(raw[_HEADER_SIZE_BYTES:start].tobytes())
    return {
        name: raw[start:][slice(*entry["data_offsets"])].view("<f4").reshape(entry["shape"])
        for name, entry in header.items()
        if name != "__metadata__" and entry["dtype"] == "F32"
    }
