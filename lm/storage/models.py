"""What a MODEL names: a run, one of its checkpoints, a Hugging Face folder, or a hub model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lm.config.model import ModelConfig
from lm.data.prompt_template import with_prompt_as_chat_template
from lm.data.readers.templates import BARE, Template
from lm.data.vocabulary import is_learned
from lm.errors import UserError
from lm.files import full_path
from lm.model import lora
from lm.model.parameters import parameter_shapes
from lm.network import hub
from lm.storage import bases, huggingface, template_file, text_limit
from lm.storage.checkpoints import Arrays
from lm.storage.placement import Placement
from lm.storage.run import RunFolder
from lm.storage.run_records import Base
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.build import hub_tokenizer, named_tokenizer
from lm.tokenizer.huggingface import NoTokenizer, read_huggingface_tokenizer
from lm.tokenizer.metadata import declared_ends


@dataclass(frozen=True)
class StoredModel:
    """All but the weights, which are read on request: so many models can be checked quickly."""

    name: str
    config: ModelConfig
    tokenizer: Tokenizer
    read: Callable[[Placement | None], tuple[int | None, dict[str, Any]]]  # with a run's step
    # Finds a name under which it stays the same model, and the files that hold its weights.
    locate: Callable[[], tuple[str, list[Path]]]
    run: RunFolder | None = None
    borrows_tokenizer: bool = False  # It has none of its own.
    read_pooler: Callable[[], Arrays] = dict
    exported_template: Template | None = None

    @property
    def template(self) -> Template | None:
        own = self.run.template() if self.run else self.exported_template
        return own or (BARE if self.config.encoder_layers else None)

    def as_base(self, of: Path) -> Base:
        """How the LoRA run in a folder will find it, and know it again."""
        return bases.describe(self, of)

    def read_parameters(self) -> Arrays:
        return self.read(None)[1]

    def __post_init__(self) -> None:
        """Tokens are often added to a tokenizer alone. Only a text that has one is then refused."""
        rows, tokenizer = self.config.vocab_size or 0, self.tokenizer
        is_imported = self.run is None or self.run.config().train.init
        added = set(tokenizer.added_tokens.values()) if is_imported else set()
        if not added.issuperset(range(rows, tokenizer.vocab_size)):
            raise UserError(
                f"{self.name} has {rows} embeddings, too few for its tokenizer's "
                f"{tokenizer.vocab_size} ids."
            )


def find_model(model: str | Path, spare_tokenizer: str | None = None) -> StoredModel:
    """`spare_tokenizer` names the one to use if the model was saved with none."""
    path = full_path(model)
    if found := find_run(model):
        run, step = found
        read = partial(_read_merged if run.record().base else RunFolder.load_parameters, run, step)
        tokenizer = run.tokenizer()
        tokenizer = tokenizer.ending_also_at([tokenizer.end_of_text])  # as its documents did
        config = text_limit.of_run(run)
        tokenizer = with_prompt_as_chat_template(
            tokenizer, run.template(), for_encoder=config.encoder_layers > 0
        )
        return StoredModel(
            path.name, config, tokenizer, read, partial(bases.locate, run, step), run
        )

    if (path / "adapter_config.json").exists() and not (path / "config.json").exists():
        raise UserError(f"{model} is an adapter for PEFT. Give its run, or a merged export.")
    name = None if (path / "config.json").exists() else hub.model_name(model)
    folder = hub.model_files(name, ["config.json"], [template_file.FILE_NAME]) if name else path
    config, is_borrowed = huggingface.read_config(folder), False
    try:
        tokenizer = hub_tokenizer(name) if name else read_huggingface_tokenizer(path)
    except NoTokenizer as error:
        tokenizer, is_borrowed = _borrow_tokenizer(folder, spare_tokenizer, error), True
    if huggingface.may_hide_a_head(config) and (
        stored := huggingface.weights_with_head(name) if name else path
    ):
        config = huggingface.with_stored_head(stored, config)

    config = text_limit.of_folder(config, folder)

    def weights() -> Path:
        return huggingface.download_weights(name) if name else path

    full_name = hub.MODEL_ALIASES.get(name, name) if name else str(path)
    return StoredModel(
        name.split("/")[-1] if name else path.name,
        config,
        tokenizer,
        read=lambda placement: (None, huggingface.read_weights(weights(), config, placement)),
        locate=lambda: (full_name, huggingface.weight_paths(weights())),
        borrows_tokenizer=is_borrowed,
        read_pooler=lambda: huggingface.read_pooler(weights(), config),
        exported_template=template_file.read_template(folder),
    )


def find_base(run: RunFolder) -> StoredModel:
    """The model that a LoRA run adapts, if it is still there and still the same."""
    return bases.find(run, find_model)


def _read_merged(
    run: RunFolder, step: int | None, placement: Placement | None
) -> tuple[int, dict[str, Any]]:
    config, parameters = run.config(), find_base(run).read_parameters()
    step, adapters = run.load_parameters(step)
    merged = lora.merge({**parameters, **adapters}, config.lora)
    merged = {name: merged[name] for name in parameter_shapes(config.model)}  # Its head may be new.
    if "positions.embedding" in merged:  # It may have been tuned with a shorter context.
        merged["positions.embedding"] = merged["positions.embedding"][: config.model.context]
    return step, placement.take(merged.items()) if placement else merged


def _borrow_tokenizer(folder: Path, name: str | None, error: NoTokenizer) -> Tokenizer:
    """Transformers' Trainer saves a checkpoint with no tokenizer, unless it was handed one."""
    if name is None or is_learned(name):
        raise UserError(
            f"{error} Put the files of the tokenizer that it was trained with there, as "
            "AutoTokenizer's save_pretrained does. To fine-tune it, naming that one is enough, as "
            "in --tokenizer gpt2."
        ) from None
    tokenizer = named_tokenizer(name)
    return tokenizer.ending_also_at(declared_ends(folder, tokenizer.vocab_size))


def find_run(name: str | Path) -> tuple[RunFolder, int | None] | None:
    """The run that a path names, with the step if it names one of the run's checkpoints."""
    path = full_path(name)
    run, parent = RunFolder(path), RunFolder(path.parent.parent)
    if run.exists():
        if not run.checkpoints().listed():
            raise UserError(f"{name} has no checkpoint yet.")
        return run, None
    if path.parent.name != "checkpoints" or not parent.exists():
        return None
    if path.name not in map(str, parent.checkpoints().listed()):
        kept = ", ".join(map(str, parent.steps())) or "none"
        raise UserError(f"{parent.path} has no checkpoint {path.name}. It has: {kept}.")
    parent.checkpoints().manifest(int(path.name))  # A foreign one is refused before any work.
    return parent, int(path.name)
