"""A model's folder, here or on the hub, and what each file in it means to us.

| File | What lm does |
|---|---|
| The configs, the safetensors, the tokenizer's files and lm's own | Reads it |
| One in `_CHANGE_THE_MODEL` | Refuses the model |
| One in `_FOR_OTHERS` | Copies it into an export |
| Any other | Nothing, and nor does Transformers when it opens these architectures |
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lm.config.model import ModelConfig
from lm.data.template import Template
from lm.errors import UserError
from lm.exchange.hf import generation_config, weight_files
from lm.files import full_path, write_json
from lm.network import hub
from lm.records import Record, read_record
from lm.tokenizer.metadata import read_table

_ADAPTER = "adapter_config.json"
_TEMPLATE = "lm-template.json"  # lm's own, which says how the model's examples were made
_TEMPLATE_VERSION = 1
_CHANGE_THE_MODEL = {
    _ADAPTER: "an adapter, which Transformers would add to its weights. Merge the two with PEFT's "
    "merge_and_unload, or for the weights alone, remove it",
    "custom_generate/generate.py": "its own code for generating, which lm never runs. To do "
    "without, remove it",
    "additional_chat_templates/default.jinja": "a chat template that Transformers would put in "
    "place of its own. To use it, move it to chat_template.jinja",
}
# Templates for tools, what sentence-transformers does with the vectors, and the terms of use.
_FOR_OTHERS = re.compile(
    r"additional_chat_templates/[^/]+\.jinja"
    r"|modules\.json|sentence_\w+_config\.json|config_sentence_transformers\.json|\d+_\w+/[^/]+"
    r"|(LICEN[CS]E|NOTICE|USE_POLICY)(\.txt|\.md)?"
)


@dataclass(frozen=True)
class Extras:
    """What an imported model holds for other programs, and so its export holds too."""

    config_keys: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    files: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    hub_name: str | None = None  # pinned to a commit

    def weights(self) -> Path:
        return weight_files.download_weights(self.hub_name) if self.hub_name else self.path

    def check_files(self) -> None:
        if found := self._files() & _CHANGE_THE_MODEL.keys():
            file = min(found)
            place = hub.repository(self.hub_name) if self.hub_name else self.path
            raise UserError(
                f"{place} has {file}, {_CHANGE_THE_MODEL[file]}, in a copy of the model's folder."
            )

    def files_for_others(self) -> dict[str, Path]:
        names = sorted(filter(_FOR_OTHERS.fullmatch, self._files()))
        if self.hub_name:
            hub.model_files(self.hub_name, ["config.json"], names)
        return {name: self.path / name for name in names}

    def _files(self) -> frozenset[str]:
        if self.hub_name and (listed := hub.listing(self.hub_name)) is not None:
            return listed
        paths = [*self.path.glob("*"), *self.path.glob("*/*")]
        return frozenset(p.relative_to(self.path).as_posix() for p in paths if p.is_file())


def find_folder(model: str | Path) -> ModelFolder:
    """Of a hub model, it fetches only the small files that say what it is."""
    folder = ModelFolder(full_path(model))
    if folder.path.suffix == ".gguf" and folder.path.is_file():
        raise UserError(
            f"{model} is a GGUF file, which lm writes for llama.cpp and does not read. Give the "
            "run or the model that it was made from."
        )
    if not any((folder.path / name).exists() for name in ("config.json", _ADAPTER)):
        name = hub.pinned(hub.model_name(model))
        others = [_TEMPLATE]
        if hub.repository(name) not in hub.MODEL_ALIASES.values():  # Theirs holds only the ids.
            others.append(generation_config.FILE_NAME)
        folder = ModelFolder(hub.model_files(name, ["config.json", _ADAPTER], others), name)
    if not (folder.path / "config.json").exists() and (folder.path / _ADAPTER).exists():
        raise UserError(f"{model} is an adapter for PEFT. Give its run, or a merged export.")
    return folder


class _StoredTemplate(Record):
    format_version: int
    template: Template


def write_template(template: Template, folder: Path) -> None:
    """An export is passed on, so it holds no example's text."""
    record = template.model_dump(mode="json", exclude={"sample"})
    write_json(folder / _TEMPLATE, {"format_version": _TEMPLATE_VERSION, "template": record})


def read_template(folder: Path) -> Template | None:
    path = folder / _TEMPLATE
    return read_record(path, _StoredTemplate, _TEMPLATE_VERSION).template if path.exists() else None


def with_text_limit(config: ModelConfig, folder: Path) -> ModelConfig:
    """Transformers cuts a classifier's text at its tokenizer's `model_max_length`."""
    if not config.labels:
        return config
    limit = read_table(folder / "tokenizer_config.json").get("model_max_length")
    if not isinstance(limit, int) or not 0 < limit < config.context:
        return config
    return config.model_copy(update={"text_limit": limit})
