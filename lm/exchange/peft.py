"""Exporting a LoRA run's adapters as a folder that stock PEFT opens."""

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from lm.config.portable import portable
from lm.config.schema import Config
from lm.errors import log
from lm.exchange.hf import marian
from lm.exchange.hf.export import exportable_as, fold_embedding_norm, save_tensors, write_prompting
from lm.exchange.hf.families import MARIAN
from lm.exchange.models import StoredModel
from lm.files import write_json
from lm.model.lora import A, B
from lm.model.parameters import parameter_shapes
from lm.runs.checkpoints import Arrays


def write_adapter(
    model: StoredModel, config: Config, adapters: Arrays, base: str, folder: Path
) -> None:
    architecture, shapes = exportable_as(config.model), parameter_shapes(config.model)
    if os.path.isabs(base):
        base = portable(config.train.init or base)
        log.info(
            "Note: the adapter names its base as %s, which PEFT looks for where it runs.", base
        )
        commit = ""
    else:
        base, _, commit = base.partition("@")
    tensors, ranks = dict[str, np.ndarray](), {}
    if architecture is MARIAN:
        adapters = {name: marian.reordered(name, weight) for name, weight in adapters.items()}
    for block, module, layers in architecture.block_modules(config.model):
        if chosen := [layer for layer in layers if layer + A in adapters]:
            # GPT-2 has queries, keys and values in one matrix. Their adapters lie side by side
            # in one of a higher rank, whose B is zero outside each one's own block.
            a = np.concatenate([adapters[layer + A] for layer in chosen], axis=1)
            b = np.block(
                [
                    [
                        adapters[own + B]
                        if own == layer
                        else np.zeros((config.lora.rank, shapes[f"{layer}.kernel"][1]), "f4")
                        for layer in layers
                    ]
                    for own in chosen
                ]
            )
            name = f"base_model.model.{architecture.prefix}{block}.{module}"
            tensors |= {f"{name}.lora_A.weight": a.T, f"{name}.lora_B.weight": b.T}
            ranks[module] = len(b)
    rows = _trained_rows(model, config) if config.lora.tokens else {}
    for module, values in rows.items():
        tensors[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"] = values
    save_tensors(tensors, folder / "adapter_model.safetensors")
    wider = {module: rank for module, rank in ranks.items() if rank != config.lora.rank}
    record: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if architecture is MARIAN else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": commit or None,
        "target_modules": list(ranks),
        "r": config.lora.rank,
        "lora_alpha": config.lora.alpha,
        "rank_pattern": wider,
        "alpha_pattern": {module: config.lora.scale * rank for module, rank in wider.items()},
        "fan_in_fan_out": not architecture.transposed,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    if rows:
        record["trainable_token_indices"] = {
            module.rpartition(".")[2]: list(config.lora.tokens) for module in rows
        }
    write_json(folder / "adapter_config.json", record)
    write_prompting(model, folder)
    shutil.copymode(folder / "adapter_config.json", folder / "adapter_model.safetensors")


def _trained_rows(model: StoredModel, config: Config) -> Arrays:
    """By their module in Transformers. PEFT stores such rows whole, and not their changes."""
    stock, parameters = fold_embedding_norm(model.config, model.read_parameters())
    architecture, rows = exportable_as(config.model), {}
    for tensor, parts in architecture.tensor_names(stock).items():
        if parts in (["tokens.embedding"], ["head.embedding"]) and parts[0] in parameters:
            module = architecture.full_name(tensor, stock).removesuffix(".weight")
            rows[module] = parameters[parts[0]][list(config.lora.tokens)]
    return rows
