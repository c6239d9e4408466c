"""What a MODEL names: a run, one of its checkpoints, a Hugging Face folder, or a hub model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from lm.config.model import ModelConfig
from lm.data.formats.prompt_template import with_prompt_as_chat_template
from lm.data.template import BARE, Template
from lm.data.vocabulary import is_learned
from lm.errors import UserError, require_at_least
from lm.exchange import bases
from lm.exchange.hf import weight_files
from lm.exchange.hf.config_json import (
    check_spare_keys,
    passed_on,
    read_config_and_rest,
    read_family,
)
from lm.exchange.hf.generation_config import GenerationDefaults, read_generation
from lm.exchange.hf.model_folder import (
    Extras,
    ModelFolder,
    find_folder,
    read_template,
    with_text_limit,
)
from lm.exchange.new_tokens import with_new_tokens
from lm.files import checkpoint_parts, full_path
from lm.model import lora
from lm.model.parameters import parameter_shapes
from lm.network import hub
from lm.runs.averaging import load_average, steps_to_average
from lm.runs.checkpoints import Arrays
from lm.runs.folder import RunFolder
from lm.runs.mirror.models import local_model
from lm.runs.placement import Placement
from lm.runs.record import Base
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
    generation: GenerationDefaults = field(default_factory=GenerationDefaults)
    read_extras: Callable[[], Extras] = Extras
    averaged: tuple[int, ...] = ()  # the steps of which its weights are the mean, if of several

    @property
    def template(self) -> Template | None:
        own = self.run.template() if self.run else self.exported_template
        return own or (BARE if self.config.encoder_layers else None)

    def as_base(self, of: Path) -> Base:
        """How the LoRA run in a folder will find it, and know it again."""
        return bases.describe(self, of)

    def read_parameters(self) -> Arrays:
        return self.read(None)[1]

    def gains_tokens(self, tokenizer: Tokenizer) -> bool:
        """Whether a run from it, which has that tokenizer, has added tokens for turns."""
        return self.run is not None and tokenizer.vocab_size > self.tokenizer.vocab_size

    def parameters_for(self, model: ModelConfig, tokenizer: Tokenizer) -> Arrays:
        """Those that a run from it starts with, which has that model and tokenizer."""
        parameters = self.read_parameters()
        if self.gains_tokens(tokenizer):
            return with_new_tokens(parameters, model, self.tokenizer, tokenizer)
        return parameters

    def __post_init__(self) -> None:
        """Tokens are often added to a tokenizer alone. Only a text that has one is then refused."""
        rows = self.config.vocab_size or 0
        tokenizer = self.tokenizer
        is_imported = self.run is None or self.run.config().train.init
        added = set(tokenizer.added_tokens.values()) if is_imported else set()
        if not added.issuperset(range(rows, tokenizer.vocab_size)):
            raise UserError(
                f"{self.name} has {rows} embeddings, too few for its tokenizer's "
                f"{tokenizer.vocab_size} ids."
            )


def find_model(
    model: str | Path, spare_tokenizer: str | None = None, *, is_base: bool = False
) -> StoredModel:
    """`spare_tokenizer` names the one to use if the model was saved with none.

    A LoRA run has its own settings and takes only weights from its base, whatever else is there.
    """
    model = local_model(model)
    if found := find_run(model):
        run, step = found
        return _open_run(full_path(model).name, run, step)
    return _import(find_folder(model), spare_tokenizer, is_base)


def find_average(model: str | Path, count: int | None) -> StoredModel:
    """For export: the mean of a run's last checkpoints, or with no count, the model as it is."""
    if count is None:
        return find_model(model)
    require_at_least("--average", count, 1)
    run, step = find_run(local_model(model, last=count)) or (None, None)
    if run is None:
        raise UserError(f"--average takes a run or one of its checkpoints, and {model} is neither.")
    stored = _open_run(full_path(model).name, run, step)
    steps = steps_to_average(run, step, count)

    def read(placement: Placement | None) -> tuple[int, dict[str, Any]]:
        mean = load_average(run, steps)
        if run.record().base:
            mean = _merged(run, _base_parameters(run), mean)
        return steps[-1], placement.take(mean.items()) if placement else mean

    return replace(stored, read=read, averaged=steps if count > 1 else ())


def _open_run(name: str, run: RunFolder, step: int | None) -> StoredModel:
    record = run.record()
    run.require_plugins("model.")  # The other parts are needed only to train it.
    config = _model_of(run)
    tokenizer = run.tokenizer()
    tokenizer = tokenizer.ending_also_at([tokenizer.end_of_text])  # as its documents did
    tokenizer = with_prompt_as_chat_template(
        tokenizer, run.template(), for_encoder=config.encoder_layers > 0
    )
    return StoredModel(
        name,
        config,
        tokenizer,
        read=partial(_read_merged if record.base else RunFolder.load_parameters, run, step),
        locate=partial(bases.locate, run, step),
        run=run,
        generation=GenerationDefaults(record.sampling, run.settings),
    )


def _model_of(run: RunFolder) -> ModelConfig:
    """A classifier reads as many tokens of a text as it did in training, wherever it goes."""
    config = run.config()
    if not config.model.labels:
        return config.model
    limit = config.longest_input
    if "train.row_length" in run.record().request.keys:  # Otherwise, the rows grew to fit.
        limit = min(limit, config.sequence_length)
    return config.model.model_copy(update={"text_limit": limit})


def _import(folder: ModelFolder, spare_tokenizer: str | None, is_base: bool) -> StoredModel:
    name = folder.hub_name
    path = folder.path
    config, spare_keys = read_config_and_rest(path)
    if not is_base:
        folder.check_files()
        check_spare_keys(spare_keys, config, path / "config.json")
    is_borrowed = False
    try:
        tokenizer = hub_tokenizer(name) if name else read_huggingface_tokenizer(path)
    except NoTokenizer as error:
        tokenizer = _borrow_tokenizer(path, spare_tokenizer, error)
        is_borrowed = True
    generation = read_generation(path)
    config = weight_files.with_stored_head(path, name, config)
    config = with_text_limit(config, path)
    config = read_family(path).with_generation(config, generation)

    def read(placement: Placement | None) -> tuple[None, dict[str, Any]]:
        return None, weight_files.read_weights(folder.weights(), config, placement)

    def read_extras() -> Extras:
        tensors = weight_files.read_spare_tensors(folder.weights(), config)
        return Extras(passed_on(spare_keys), tensors, folder.files_for_others())

    return StoredModel(
        hub.repository(name).split("/")[-1] if name else path.name,
        config,
        tokenizer,
        read,
        locate=lambda: (name or str(path), weight_files.weight_paths(folder.weights())),
        borrows_tokenizer=is_borrowed,
        read_pooler=lambda: weight_files.read_pooler(folder.weights(), config),
        exported_template=read_template(path),
        generation=generation,
        read_extras=read_extras,
    )


def find_base(run: RunFolder) -> StoredModel:
    """The model that a LoRA run adapts, if it is still there and still the same."""
    return bases.find(run, partial(find_model, is_base=True))


def _base_parameters(run: RunFolder) -> Arrays:
    return find_base(run).parameters_for(run.config().model, run.tokenizer())


def _read_merged(
    run: RunFolder, step: int | None, placement: Placement | None
) -> tuple[int, dict[str, Any]]:
    base = _base_parameters(run)
    step, adapters = run.load_parameters(step)
    merged = _merged(run, base, adapters)
    return step, placement.take(merged.items()) if placement else merged


def _merged(run: RunFolder, base: Arrays, adapters: Arrays) -> dict[str, Any]:
    config = run.config()
    merged = lora.merge({**base, **adapters}, config.lora)
    merged = {name: merged[name] for name in parameter_shapes(config.model)}  # Its head may be new.
    if "positions.embedding" in merged:  # It may have been tuned with a shorter context.
        merged["positions.embedding"] = merged["positions.embedding"][: config.model.context]
    return merged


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
    path = full_path(local_model(name))
    run = RunFolder(path)
    if run.exists():
        if not run.checkpoints().listed():
            raise UserError(f"{name} has no checkpoint yet.")
        return run, None
    parts = checkpoint_parts(path)
    if parts is None or not (parent := RunFolder(parts[0])).exists():
        return None
    if path.name not in map(str, parent.checkpoints().listed()):
        kept = ", ".join(map(str, parent.steps())) or "none"
        raise UserError(f"{parent.path} has no checkpoint {path.name}. It has: {kept}.")
    parent.checkpoints().manifest(int(path.name))  # A foreign one is refused before any work.
    return parent, int(path.name)
