"""Turning the dial: the depth and the length that suit a corpus, a machine and an allowance."""

import math
from bisect import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

from rich.filesize import decimal

from lm.config.base import MAX_LAYERS
from lm.config.presets import DIAL
from lm.config.schema import Config
from lm.data import mixture
from lm.data.estimate import BYTES_PER_BPE_TOKEN, CorpusSize
from lm.data.vocabulary import bpe_size
from lm.errors import Caution, UserError, some
from lm.planning import laws, speed
from lm.planning.flops import flops_per_token
from lm.planning.layout import Layout, fits
from lm.runs.outcome import BLOCKS
from lm.runtime.progress import duration
from lm.training.setup.dial import WEB_TEXT, chosen_keys, describe_dial, web_text
from lm.training.setup.fitting import with_vocabulary
from lm.training.setup.launch import Launch

FEWEST_TIMED_STEPS = 10
FEWEST_TOKENS_READ = 8_000_000  # which take seconds, and leave room for a faster machine
LAST_VALIDATION_SHARE = 0.1  # of the time, at most
FEWEST_VALIDATED, MOST_VALIDATED = 2**10, 2**21  # tokens, at the end
_ENDS_EARLY = f"the run ends after {laws.MOST_PASSES} passes, even if time is left"


class Machine(NamedTuple):
    """Where a run would train."""

    layout_for: Callable[..., Layout]  # of a `Config`, and optionally its `real_ids`
    mfu: float
    is_attached: bool


def choose(
    launch: Launch, corpus: CorpusSize, machine: Machine, spent: float, *, is_read: bool
) -> Launch:
    """The launch with the dial's settings, and notes on them. `spent` seconds are gone already.

    It is asked twice. From an estimate of the corpus, it chooses the tokenizer and how much to
    read. Once the corpus `is_read`, those stay, and the rest is chosen again from what is known.
    """
    chooser = _Chooser(launch, corpus, machine, spent, is_read)
    config, notes = chooser.choice()
    if not is_read:
        config = chooser.reading_enough(config)
        warnings = [Caution(line) for line in _early_warnings(launch, config, corpus)]
        return replace(launch, config=config, dial_warnings=warnings)
    return replace(launch, config=config, dial_notes=notes)


def _early_warnings(launch: Launch, config: Config, corpus: CorpusSize) -> Iterator[str]:
    """Those that the user should have before the corpus takes its time to prepare."""
    limit, tokens = config.data.max_tokens, corpus.total.train_tokens
    if config.dial.seconds and tokens is None and not limit:
        yield (
            "all of these sources will be read, however long it takes. To limit that, make a "
            "store of each with `lm prepare --max-tokens`."
        )
    has_our_rate = "optimizer.learning_rate" in chosen_keys(config, launch.request)
    if has_our_rate and config.optimizer.name != "muon":
        yield (
            f"the dial's rates are those for Muon, so {config.optimizer.name} gets the head's rate "
            "for every matrix, which may be far too high. Set optimizer.learning_rate and "
            "optimizer.warmup_steps."
        )


def timed(
    launch: Launch, config: Config, corpus: CorpusSize, pace: speed.Pace
) -> tuple[Launch, Config]:
    """The last word on the length, from a step that was compiled with `config`, and timed."""
    most = _most_tokens(launch, corpus)
    config = _within(launch, config, pace, most)
    is_cut = (config.train.steps + 1) * config.tokens_per_step > most
    if is_cut and not launch.lacks_text:
        note = Caution(f"the corpus is small, so {_ENDS_EARLY}. More text would help.")
        launch = replace(launch, dial_notes=[*launch.dial_notes, note])
    return launch, config


def _most_tokens(launch: Launch, corpus: CorpusSize) -> float:
    """That a timed run will train on. A shape that the user fixed gets all of its time."""
    is_free = launch.request.preset == DIAL and "model.layers" not in launch.request.keys
    return laws.MOST_PASSES * _scarcest(launch.config, corpus).a_pass if is_free else math.inf


def _within(
    launch: Launch,
    config: Config,
    pace: speed.Pace,
    most: float,
    reading: Callable[[int], float] = lambda tokens: 0,
) -> Config:
    """With as many steps as end on time, up to `most` tokens. Nothing that is compiled changes.

    `reading` gives the seconds that it takes to prepare enough text for so many tokens.
    """

    def seconds_for(steps: int) -> float:
        whole = pace.duration(_with_steps(launch, config, steps))
        return reading(steps * config.tokens_per_step) + whole.in_steps + whole.in_the_rest

    seconds = config.dial.seconds or 0
    if "train.final_eval_tokens" not in launch.request.keys:
        scored, allowed = MOST_VALIDATED, LAST_VALIDATION_SHARE * seconds
        while scored > FEWEST_VALIDATED and pace.validation(scored, BLOCKS) > allowed:
            scored //= 2
        config = config.changed({"train.final_eval_tokens": scored})
    steps = bisect(range(1, int(seconds / pace.step) + 1), seconds, key=seconds_for)
    if steps < FEWEST_TIMED_STEPS:
        raise _TooShort(config, pace.after(reading(0)))
    return _with_steps(launch, config, max(1, int(min(steps, most / config.tokens_per_step))))


class _TooShort(UserError):
    def __init__(self, config: Config, pace: speed.Pace):
        rest = pace.starting + pace.validation(config.train.final_eval_tokens, BLOCKS) + pace.ending
        minutes = math.ceil(1.5 * (rest + 10 * FEWEST_TIMED_STEPS * pace.step) / 60)
        enough, step = f"--minutes {minutes}", float(f"{pace.step:.2g}")
        if price := config.dial.price:
            enough = f"--budget {math.ceil(minutes / 60 * price)}"
        super().__init__(
            f"{describe_dial(config.dial)} leaves no time to train. Preparing the text, compiling "
            f"and the last validation take about {duration(rest)}, and a step {step:,g} s. "
            f"Try {enough}. If the corpus is large, make a store of it first with `lm prepare`."
        )


def _with_steps(launch: Launch, config: Config, steps: int) -> Config:
    """It is called thousands of times, so it skips the checks of `Config.changed`."""
    train, checkpoint = {"steps": steps, "epochs": None}, {}
    if launch.request.preset == DIAL:
        if "train.eval_every" not in launch.request.keys:
            train["eval_every"] = laws.interval(steps)
        if "checkpoint.every" not in launch.request.keys:
            checkpoint["every"] = laws.interval(steps)
    sections = {
        "train": config.train.model_copy(update=train),
        "checkpoint": config.checkpoint.model_copy(update=checkpoint),
    }
    return config.model_copy(update=sections)


class _Scarcest(NamedTuple):
    """The text that runs out first, and so ends a pass."""

    name: str
    tokens: float
    share: float = 1  # of a run's tokens

    @property
    def a_pass(self) -> float:
        return self.tokens / self.share


def _scarcest(config: Config, corpus: CorpusSize) -> _Scarcest:
    """A size that is not known counts as endless."""
    sizes = [each.train_tokens if each.is_whole else None for each in corpus.sources]
    known = [math.inf if size is None else max(1, size) for size in sizes]
    if len(config.data.weights) < 2:
        return _Scarcest("the corpus", sum(known))
    names, shares = [each.name for each in corpus.sources], mixture.shares(config.data.weights)
    drawn = (_Scarcest(*each) for each in zip(names, known, shares, strict=True))
    return min((each for each in drawn if each.share), key=lambda each: each.a_pass)


@dataclass(frozen=True)
class _Chooser:
    launch: Launch
    corpus: CorpusSize
    machine: Machine
    spent: float
    is_read: bool

    def choice(self) -> tuple[Config, list[str]]:
        launch = self.launch
        dial, given = launch.config.dial, self._given
        if launch.request.preset != DIAL:
            return self._of_length(launch.config), []
        if dial.depth and not (dial.flops or dial.tokens):
            return self._at_its_own_length(dial.depth)
        if depth := dial.depth or given.get("model.layers"):
            return self._of_length(self._config(depth, self._candidate(depth).tokens)), []

        affordable = cache(self._candidate)
        best = laws.best_depth(self._fitting(affordable), self._text)
        wanted = laws.best_depth(self._fitting(affordable))
        assert best and wanted
        most = _most_tokens(launch, self.corpus) if dial.seconds else math.inf
        config = self._of_length(self._config(best.depth, min(best.tokens, most)), most)
        notes, effects = [f"Dial: {describe_dial(dial)} gives depth {best.depth}."], []
        if best.depth < wanted.depth:
            effects.append(f"it has {some(best.depth, 'layer')} in place of {wanted.depth}")
        if best.tokens > most:
            effects.append(_ENDS_EARLY)
        if effects:
            notes.append(self._too_little_text(", and ".join(effects), wanted))
        return config, notes

    def reading_enough(self, config: Config) -> Config:
        """Reading costs time too, so a stream is read only as far as the run needs."""
        if (limit := self._reading_limit(config.train.steps * config.tokens_per_step)) is None:
            return config
        settings: dict[str, Any] = {"data.max_tokens": limit}
        if "data.sources" not in self._given and config.data.names[0].startswith(WEB_TEXT):
            settings["data.sources"] = [web_text(limit)]
        return config.changed(settings)

    @cached_property
    def _given(self) -> dict[str, Any]:
        keys = self.launch.request.keys
        given = {key: value for key, value in self.launch.config.flat().items() if key in keys}
        if self.is_read:
            given["data.tokenizer"] = self.launch.config.data.tokenizer
        return given

    @cached_property
    def _text(self) -> float:
        return _scarcest(self.launch.config, self.corpus).a_pass

    def _at_its_own_length(self, depth: int) -> tuple[Config, list[str]]:
        size = self._parameters(depth)
        wanted = laws.Candidate(depth, size, laws.best_tokens(depth, size))
        epochs, total = self._given.get("train.epochs"), self.corpus.total.train_tokens
        if epochs or "train.steps" in self._given:
            return self._config(depth, epochs * total if epochs and total else wanted.tokens), []
        most = laws.MOST_PASSES * self._text
        config = self._config(depth, min(wanted.tokens, most))
        if wanted.tokens <= most:
            return config, []
        note = self._too_little_text(f"the run stops after {laws.MOST_PASSES} passes", wanted)
        suited = 1
        while suited < depth and laws.corpus_needed(self._parameters(suited + 1)) <= self._text:
            suited += 1
        if suited < depth:
            note = Caution(f"{note} This much text suits --depth {suited}.")
        return config, [note]

    def _too_little_text(self, effect: str, wanted: laws.Candidate) -> str:
        name, tokens, share = _scarcest(self.launch.config, self.corpus)
        times = max(1.1, laws.corpus_needed(wanted.parameters, wanted.tokens) / self._text)
        factor = f"{times:.1f}" if times < 10 else f"{float(f'{times:.2g}'):,.0f}"
        size = decimal(int(times * tokens * BYTES_PER_BPE_TOKEN))
        other = ", or with a lower weight for that source" if share < 1 else ""
        return Caution(
            f"{name} gives only {'' if self.corpus.total.is_exact else 'about '}{tokens:,.0f} "
            f"tokens. So that the model does not learn them by heart, {effect}. It would do better "
            f"with {factor} times as much text, which is about {size}{other}."
        )

    def _fitting(self, affordable: Callable[[int], laws.Candidate]) -> Iterator[laws.Candidate]:
        """Every depth from 1, as long as it fits in the time and in memory."""
        yield affordable(1)
        for depth in range(2, MAX_LAYERS + 1):
            try:
                candidate = affordable(depth)
            except _TooShort:
                return
            config = self._sized(self._config(depth, candidate.tokens))
            if not fits(config, self.machine.layout_for(config)):
                return
            yield candidate

    def _candidate(self, depth: int) -> laws.Candidate:
        size = self._parameters(depth)
        tokens = laws.best_tokens(depth, size)
        for _ in range(2):  # The batch depends on the tokens, and a token's cost on the batch.
            config = self._of_length(self._config(depth, tokens))
            tokens = config.train.steps * config.tokens_per_step
        return laws.Candidate(depth, size, tokens)

    def _config(self, depth: int, tokens: float) -> Config:
        shape = laws.shape(depth, self._given, self._text)
        return self.launch.config.changed(shape | laws.training(depth, shape, tokens, self._given))

    def _parameters(self, depth: int) -> int:
        shape = laws.shape(depth, self._given, self._text)
        return laws.parameters(shape, self._vocabulary(shape["data.tokenizer"]))

    def _vocabulary(self, tokenizer: str) -> int:
        """A token store brings its own."""
        is_stored = self.corpus.total.train_tokens and not self.corpus.bytes_to_store
        is_ours = self.launch.request.preset == DIAL and "data.tokenizer" not in self._given
        return bpe_size(tokenizer) if is_ours and not is_stored else self.corpus.vocab_size

    def _sized(self, config: Config) -> Config:
        size = self._vocabulary(config.data.tokenizer)
        return with_vocabulary(config, size, self.corpus.has_mask)

    def _of_length(self, config: Config, most: float = math.inf) -> Config:
        """With the steps that the allowance buys."""
        dial, sized = config.dial, self._sized(config)
        if not dial.seconds:
            tokens = dial.tokens or (dial.flops or 0) / flops_per_token(sized)
            return _with_steps(self.launch, config, max(1, round(tokens / config.tokens_per_step)))

        layout, machine = self.machine.layout_for(sized), self.machine
        pace = speed.forecast(sized, layout, self.corpus, machine.mfu, machine.is_attached)
        if pace is None:
            raise UserError(
                "lm knows this hardware's speed only under train.precision=auto, so it cannot "
                "tell what the time would buy. Leave that setting out, or give --depth."
            )
        reading = partial(self._seconds_to_read, config)
        return _within(self.launch, config, pace.after(self.spent), most, reading)

    def _seconds_to_read(self, config: Config, tokens: float) -> float:
        limit = None if self.is_read else self._reading_limit(tokens)
        return speed.preparing_seconds(config, limit or speed.tokens_to_prepare(self.corpus))

    def _reading_limit(self, tokens: float) -> int | None:
        """None if all is to be read.

        The first of several sources would use up any limit. So would a folder's first files, and
        the model would then learn from, and be validated on, only what comes early in the alphabet.
        """
        corpus = self.corpus
        is_fixed = "data.max_tokens" in self._given or self._given.get("train.epochs")
        if is_fixed or len(corpus.sources) > 1 or not corpus.is_remote:
            return None
        needed = max(FEWEST_TOKENS_READ, 1.02 * tokens)  # with those that are held out
        unit = 10 ** (int(math.log10(needed)) - 1)  # A round number finds its store again.
        return int(unit * math.ceil(needed / unit))
