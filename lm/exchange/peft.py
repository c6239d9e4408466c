"""Exporting a LoRA run's adapters as a folder that stock PEFT opens."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lm.config.portable import portable
from lm.config.schema import Config
from lm.errors import UserError, log
from lm.exchange.destination import appearing_whole, check_destination, save_tensors
from lm.exchange.hf.export import fold_embedding_norm, write_prompting
from lm.exchange.hf.families import exportable_as
from lm.exchange.hf.families.base import HfFamily, Weight
from lm.exchange.models import StoredModel, find_average, find_base, find_run
from lm.files import write_json
from lm.model.lora import A, B
from lm.model.parameters import parameter_shapes
from lm.runs.averaging import load_average
from lm.runs.checkpoints import Arrays
from lm.runs.mirror.models import local_model

_WRAPPER = "base_model.model."  # PEFT puts this before the name of each module.


def export_adapter(
    name: str | Path,
    destination: Path,
    write_card: Callable[[StoredModel, int], str],
    average: int | None,
) -> None:
    check_destination(destination)
    run, step = find_run(local_model(name, last=average or 1)) or (None, None)
    if run is None or run.record().base is None:
        raise UserError(f"{name} was not trained with lora.rank, so it has no adapter.")
    config = run.config()
    family = exportable_as(config.model)
    record: dict[str, Any] = {"peft_type": "LORA", "task_type": family.peft_task(config)}
    model = find_average(name, average)
    base = find_base(run)
    record |= _base_keys(base, config)

    if steps := model.averaged:
        step, adapters = steps[-1], load_average(run, steps)
        config = _with_joined_adapters(config, len(steps))
    else:
        step, adapters = run.load_parameters(step)
    tensors, ranks = _adapter_tensors(family, config, adapters)
    record |= _rank_keys(family, config, ranks)
    if config.lora.tokens:
        rows = _trained_rows(family, model, config.lora.tokens)
        for module, values in rows.items():
            tensors[f"{_WRAPPER}{module}.token_adapter.trainable_tokens_delta"] = values
        record["trainable_token_indices"] = {
            module.rpartition(".")[2]: list(config.lora.tokens) for module in rows
        }

    with appearing_whole(destination, write_card(model, step)) as folder:
        save_tensors(tensors, folder / "adapter_model.safetensors")
        write_json(folder / "adapter_config.json", record)
        write_prompting(model, folder)
    if base.run:
        log.info("Note: PEFT must load this onto an export of %s.", base.run.path)
    if base.gains_tokens(model.tokenizer):
        log.info(
            "Note: the run added tokens for turns. AutoPeftModelForCausalLM makes room for them. "
            "Before PeftModel.from_pretrained, call resize_token_embeddings(%d) on the base.",
            model.tokenizer.vocab_size,
        )


def _with_joined_adapters(config: Config, count: int) -> Config:
    """Side by side, so many adapters have that many times the rank, and the same scale."""
    joined = {"rank": count * config.lora.rank, "alpha": count * config.lora.alpha}
    return config.model_copy(update={"lora": config.lora.model_copy(update=joined)})


def _base_keys(base: StoredModel, config: Config) -> dict[str, Any]:
    place, _ = base.locate()
    if not os.path.isabs(place):
        repository, _, commit = place.partition("@")
        return {"base_model_name_or_path": repository, "revision": commit or None}
    name = portable(config.train.init or place)
    log.info("Note: the adapter names its base as %s, which PEFT looks for where it runs.", name)
    return {"base_model_name_or_path": name, "revision": None}


def _rank_keys(family: HfFamily, config: Config, ranks: dict[str, int]) -> dict[str, Any]:
    wider = {module: rank for module, rank in ranks.items() if rank != config.lora.rank}
    return {
        "target_modules": list(ranks),
        "r": config.lora.rank,
        "lora_alpha": config.lora.alpha,
        "rank_pattern": wider,
        "alpha_pattern": {module: config.lora.scale * rank for module, rank in wider.items()},
        "fan_in_fan_out": not family.is_transposed,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }


def _adapter_tensors(
    family: HfFamily, config: Config, adapters: Arrays
) -> tuple[dict[str, Weight], dict[str, int]]:
    """PEFT's tensors, and the rank of each module that has an adapter.

    A module may fuse several of our layers, as GPT-2 does its queries, keys and values. Their
    adapters then lie side by side in one of a higher rank, whose B is zero outside each one's own.
    """
    shapes = parameter_shapes(config.model)
    unwritten = {
        name: family.to_adapter(name, weight)
        for name, weight in adapters.items()
        if name.endswith((A, B))
    }
    tensors, ranks = {}, {}
    for block, module, layers in family.block_modules(config.model):
        adapted = [layer for layer in layers if layer + A in unwritten]
        if not adapted:
            continue
        zeros = {
            layer: np.zeros((config.lora.rank, shapes[f"{layer}.kernel"][1]), "f4")
            for layer in layers
        }
        a_parts, b_parts = [], []
        for layer in adapted:
            a_parts.append(unwritten.pop(layer + A))
            outputs = zeros | {layer: unwritten.pop(layer + B)}
            b_parts.append(family.fuse(list(outputs.values()), config.model))
        name = f"{_WRAPPER}{family.prefix}{block}.{module}"
        tensors[f"{name}.lora_A.weight"] = np.concatenate(a_parts, axis=1).T
        tensors[f"{name}.lora_B.weight"] = np.concatenate(b_parts).T
        ranks[module] = config.lora.rank * len(adapted)
    if unwritten:
        raise UserError(
            f"{family.class_name} has no module for {next(iter(unwritten))}. Leave out --adapter, "
            "to merge this run."
        )
    return tensors, ranks


def _trained_rows(family: HfFamily, model: StoredModel, ids: Sequence[int]) -> Arrays:
    """By their module in Transformers. PEFT stores such rows whole, and not their changes."""
    stock, parameters = fold_embedding_norm(model.config, model.read_parameters())
    rows = {}
    for table in ("tokens.embedding", "head.embedding"):
        if table in parameters:
            for tensor in family.names_of(table, stock):
                module = family.full_name(tensor, stock).removesuffix(".weight")
                rows[module] = family.to_adapter(table, parameters[table][list(ids)])
    return rows
