"""Exporting a model as a folder that stock Transformers opens. Its family says what to write."""

import shutil
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from lm.config.model import ModelConfig
from lm.errors import UserError, log
from lm.exchange.destination import appearing_whole, check_destination, save_tensors
from lm.exchange.hf import generation_config
from lm.exchange.hf.families import exportable_as, nearest_family
from lm.exchange.hf.families.base import HfFamily, Weight
from lm.exchange.hf.keys import Keys, embedded_ids
from lm.exchange.hf.model_folder import Extras, write_template
from lm.exchange.models import StoredModel, find_average, find_model
from lm.files import write_json
from lm.model.parameters import assemble, parameter_shapes
from lm.runs.checkpoints import Arrays
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.export import reads_back_as, write_huggingface_tokenizer

# It writes the card of a model, from a run's step and the weights at that step.
CardWriter = Callable[[StoredModel, int | None, Arrays], str]

_PROBE_TOKENS = 16
_TOLERANCE = 1e-4  # of a logit that is read back


def export_folder(
    name: str | Path, destination: Path, write_card: CardWriter, average: int | None
) -> None:
    """The folder appears only once the model has been read back from it unchanged."""
    check_destination(destination)
    model = find_average(name, average)
    family = exportable_as(model.config, model.tokenizer)
    step, parameters = model.read(None)
    with appearing_whole(destination, write_card(model, step, parameters)) as folder:
        write_prompting(model, folder)
        extras = model.read_extras()
        _write_model(family, model, parameters, extras, folder)
        for file_name, path in extras.files.items():
            (folder / file_name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / file_name)
        _check_read_back(family, model, parameters, folder)
    log.info("Exported as %s, and read back with the same logits.", family.class_for(model.config))


def write_prompting(model: StoredModel, folder: Path) -> None:
    """What puts a text to the model and ends its answer: the tokenizer, template and end ids."""
    write_huggingface_tokenizer(model.tokenizer, folder, model.config)
    if model.template:
        write_template(model.template, folder)
    if keys := nearest_family(model.config).generation_keys(model.config, model.tokenizer):
        write_json(folder / generation_config.FILE_NAME, keys | model.generation.passed_on())


def fold_embedding_norm(config: ModelConfig, parameters: Arrays) -> tuple[ModelConfig, Arrays]:
    """No stock model has that norm, but it acts on each row alone, so the table can hold it."""
    if not config.embedding_norm:
        return config, parameters
    folded = dict(parameters)
    table = folded["tokens.embedding"]
    if config.tied_head:
        folded["head.embedding"] = table
    lengths = np.sqrt(np.square(table).mean(axis=1, keepdims=True) + config.norm_eps)
    folded["tokens.embedding"] = table / lengths * folded.pop("embedding_norm.scale")
    return config.model_copy(update={"embedding_norm": False, "tied_head": False}), folded


def _write_model(
    family: HfFamily, model: StoredModel, parameters: Arrays, extras: Extras, folder: Path
) -> None:
    config, parameters = fold_embedding_norm(model.config, parameters)
    stock = family.stock_config(config, model.tokenizer)
    keys = family.config_keys(stock, model.tokenizer)
    tensors = _tensors(family, stock, parameters, model.tokenizer)
    _add_extras(extras, family, keys, tensors)
    save_tensors(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", keys)


def _tensors(
    family: HfFamily, stock: ModelConfig, parameters: Arrays, tokenizer: Tokenizer
) -> dict[str, Weight]:
    unwritten = {}
    for name, shape in parameter_shapes(stock).items():
        if name in parameters:
            unwritten[name] = parameters[name][: shape[0]]  # without the rows that pad a table
        else:
            unwritten[name] = np.zeros(shape, np.float32)  # a bias that only the stock model has
    unwritten = family.adjusted(unwritten, tokenizer)
    tensors = {}
    for name, held in family.tensor_names(stock).items():
        if held and held[0] in unwritten:
            own = {parameter: unwritten.pop(parameter) for parameter in held}
            tensors[family.full_name(name, stock)] = family.to_tensor(own, stock)
    return tensors


def _add_extras(extras: Extras, family: HfFamily, keys: Keys, tensors: dict[str, Weight]) -> None:
    """A model that came with another task's head keeps it, and the class that runs it."""
    [our_class] = keys["architectures"]
    their_class, *_ = extras.config_keys.get("architectures") or [""]
    keeps_class = extras.tensors and str(their_class).startswith(family.stem)
    written_class = their_class if keeps_class else our_class
    keys |= {**extras.config_keys, "architectures": [written_class]}

    headless_class = f"{family.stem}Model"  # Its tensors' names have no prefix.
    prefix = "" if written_class == headless_class else family.prefix
    if our_class == headless_class:
        for name in list(tensors):
            tensors[prefix + name] = tensors.pop(name)
    for name, tensor in extras.tensors.items():
        tensors[prefix + name if name.startswith(family.other_tasks_in_body) else name] = tensor


def _check_read_back(
    family: HfFamily, model: StoredModel, parameters: Arrays, folder: Path
) -> None:
    copy = find_model(folder)
    tokenizer = family.tokenizer_read_back(model.tokenizer)
    if not reads_back_as(copy.tokenizer, tokenizer) or copy.tokenizer.end_ids != tokenizer.end_ids:
        raise UserError("The export did not give back the same tokenizer, so nothing was written.")

    rows = embedded_ids(model.config, tokenizer)
    length = min(_PROBE_TOKENS, model.config.context)
    ids = np.random.default_rng(0).integers(rows, size=(1, length))
    probe = jax.jit(family.probe)
    with jax.default_matmul_precision("highest"):
        before = np.asarray(probe(assemble(model.config, parameters), ids))
        after = np.asarray(probe(assemble(copy.config, copy.read_parameters()), ids))
    if not np.allclose(before[..., :rows], after[..., :rows], rtol=_TOLERANCE, atol=_TOLERANCE):
        raise UserError("The export did not give back the same logits, so nothing was written.")
