"""The one path of scoring: choose a format, read, set apart what was seen, and measure."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from lm.config.data import DataConfig
from lm.config.kinds import kind_of
from lm.config.portable import portable_names
from lm.config.schema import Config
from lm.data.formats.base import ExampleFormat
from lm.data.store.in_bucket import local_if_a_store
from lm.data.store.manifest import Store, is_store, open_store
from lm.data.store.schema import Contents
from lm.errors import UserError, tell
from lm.evaluation.figures import Figures, score_result
from lm.evaluation.scoring.answers import AnswerScorer
from lm.evaluation.scoring.base import Advance, Material, ScoreOptions, Scorer
from lm.evaluation.scoring.choosing import chooser_for
from lm.evaluation.scoring.labels import LabelScorer
from lm.evaluation.scoring.seen import trained_on
from lm.evaluation.scoring.text import TextScorer
from lm.files import full_path
from lm.inference.engine import Engine
from lm.inference.handle import ModelHandle
from lm.runs.folder import RunFolder
from lm.runtime.devices import local_devices
from lm.runtime.progress import Activity
from lm.tokenizer.turns import reads_tokens_of
from lm.training.setup.lineage import tokens_of

AnyScorer = Scorer[Any, Any, Any]
SCORERS: dict[Contents, type[AnyScorer]] = {
    "documents": TextScorer,
    "answers": AnswerScorer,
    "labels": LabelScorer,
}


def score_model(model: ModelHandle, data: DataConfig, options: ScoreOptions) -> dict[str, Any]:
    """`data` has the sources and the reading options. With no source, a run's own is meant."""
    scorer, material = _read(model, data, options)
    trained = trained_on(model.run, is_own_validation=not data.names)
    with TemporaryDirectory() as scratch:
        parts = scorer.divide(material, trained, Path(scratch))
        engine = model.start_engine(options.precision, local_devices(options.devices))
        with Activity("scoring", material.size) as activity:
            measured = [_measure(scorer, engine, part, activity.advance) for part in parts]
    notes = material.notes()
    if empty := [name for name in material.sources if not any(name in m for m in measured)]:
        only_those = scorer.format.data.model_copy(update={"sources": empty, "pairs": None})
        raise replace(scorer.format, data=only_those).nothing_in(notes)
    tell(notes)

    protocol = {
        "context": engine.context,
        **material.protocol,
        "limit": options.limit,
        "precision": str(engine.decoder.dtype),
        "training_text": trained.protocol,
    }
    unseen_and_seen = []
    for part, of_part in zip(parts, measured, strict=True):
        figures = _summarise(scorer, of_part, material.weights)
        if figures:
            scorer.add_totals(figures, protocol, engine, list(part.values()))
        unseen_and_seen.append(figures)
    unseen, seen = unseen_and_seen
    return score_result(model.name, unseen, seen, protocol)


class _HeldOut(NamedTuple):
    store: Store
    run_config: Config | None  # A store that is named by itself has none.


def _read(
    model: ModelHandle, data: DataConfig, options: ScoreOptions
) -> tuple[AnyScorer, Material[Any]]:
    def scorer_of(example_format: ExampleFormat) -> AnyScorer:
        return SCORERS[example_format.contents](example_format, model, options)

    chooser = chooser_for(model, data, generates=options.generate)
    held_out = _held_out(model, data)
    if held_out is None:
        scorer = scorer_of(chooser.for_sources(data))
        return scorer, scorer.read_sources()

    store, run_config = held_out
    if not reads_tokens_of(model.tokenizer, store.tokenizer):
        raise UserError(f"The tokens in {store.folder} are another tokenizer's. Score their text.")
    scorer = scorer_of(chooser.for_store(store))
    material = scorer.read_validation(store, run_config or Config(model=model.config))
    how = material.protocol["scoring"]
    if material.weights:
        how += "; sources weighted by data.weights"
    if run_config and run_config.train.objective != kind_of(model.config).objective:
        how += (
            "; the loss is plain cross-entropy, which need not be that of the run's objective, "
            + run_config.train.objective
        )
    return scorer, replace(material, protocol=material.protocol | {"scoring": how})


def _held_out(model: ModelHandle, data: DataConfig) -> _HeldOut | None:
    """A run, or a store of examples, stands for its validation set."""
    if not data.names:
        _refuse_reading_options(data, "The reading options need a SOURCE to read.")
        if model.run is None:
            raise UserError(
                f"{model.name} is no run folder, so it has no validation set. Name a SOURCE."
            )
        return _HeldOut(tokens_of(model.run), model.run.config())
    for path in map(full_path, map(local_if_a_store, data.sources)):
        run = RunFolder(path)
        has_examples_stored = (
            is_store(path) and open_store(path, verify=False).contents != "documents"
        )
        if not (run.exists() or has_examples_stored):
            continue
        what = f"{path} stands for its validation set"
        if len(data.names) > 1:
            raise UserError(f"{what}, and must be the only source.")
        _refuse_reading_options(data, f"{what}, which is already read. Give no reading options.")
        if run.exists():
            return _HeldOut(tokens_of(run), run.config())
        return _HeldOut(open_store(path), None)
    return None


def _refuse_reading_options(data: DataConfig, message: str) -> None:
    if data != DataConfig(sources=data.sources):
        raise UserError(message)


def _measure(
    scorer: AnyScorer, engine: Engine, sources: Mapping[str, Any], advance: Advance
) -> dict[str, Any]:
    """Of each source that has anything."""
    measured = {name: scorer.measure(engine, items, advance) for name, items in sources.items()}
    return {name: each for name, each in measured.items() if each is not None}


def _summarise(
    scorer: AnyScorer, measured: Mapping[str, Any], weights: Mapping[str, float]
) -> Figures | None:
    if not measured:
        return None
    each = {name: scorer.summarise([found], ()) for name, found in measured.items()}
    own_weights = [weights.get(name, 0) for name in measured]
    if len(each) == 1 and not any(own_weights):
        [only] = each.values()
        figures = only.copy()
    else:
        figures = scorer.summarise(list(measured.values()), own_weights if any(own_weights) else ())
    short = portable_names(measured)
    figures["sources"] = [Figures(name=short[name]) | found for name, found in each.items()]
    return figures
