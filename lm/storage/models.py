"""What a MODEL names: a run, one of its checkpoints, a Hugging Face folder, or a hub model."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from lm import hub
from lm.config import ModelConfig
from lm.errors import UserError
from lm.storage import huggingface
from lm.storage.checkpoints import Arrays
from lm.storage.run import RunFolder
from lm.tokenizer.build import hub_tokenizer
from lm.tokenizer.core import Tokenizer
from lm.tokenizer.huggingface import read_huggingface_tokenizer


@dataclass(frozen=True)
class StoredModel:
    """All but the weights, which are read on request: so many models can be checked quickly."""

    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    read: Callable[[], tuple[int | None, Arrays]]  # gives a run's step too
    run: RunFolder | None = None

    def read_parameters(self) -> Arrays:
        return self.read()[1]

    def __post_init__(self) -> None:
        if (self.config.vocab_size or 0) < self.tokenizer.vocab_size:
            raise UserError(
                f"{self.name} has {self.config.vocab_size} embeddings, too few for its tokenizer's "
                f"{self.tokenizer.vocab_size} ids."
            )


def find_model(model: str | Path) -> StoredModel:
    path = Path(os.path.abspath(Path(model).expanduser()))
    run, parent = RunFolder(path), RunFolder(path.parent.parent)
    if run.exists():
        if not run.steps():
            raise UserError(f"{model} has no checkpoint yet.")
        return _from_run(path.name, run, None)
    if path.parent.name == "checkpoints" and parent.exists():
        if not (path.is_dir() and path.name.isdecimal()):
            kept = ", ".join(map(str, parent.steps())) or "none"
            raise UserError(f"{parent.path} has no checkpoint {path.name}. It has: {kept}.")
        return _from_run(path.name, parent, int(path.name))
    if (path / "config.json").exists():
        config = huggingface.read_config(path)
        return StoredModel(
            path.name,
            config,
            read_huggingface_tokenizer(path),
            lambda: (None, huggingface.read_weights(path, config)),
        )

    name = hub.model_name(model)
    config = huggingface.read_config(hub.model_files(name, ["config.json"]))
    return StoredModel(
        name.split("/")[-1],
        config,
        hub_tokenizer(name),
        lambda: (None, huggingface.read_weights(hub.model_weights(name), config)),
    )


def _from_run(name: str, run: RunFolder, step: int | None) -> StoredModel:
    read = partial(run.load_parameters, step)
    return StoredModel(name, run.read()[0].model, Tokenizer.load(run.path), read, run)
