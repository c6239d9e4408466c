"""What `lm train` shows at the end: the loss, a sample, and commands to try."""

import gc
from collections.abc import Callable

from lm.api.training import Run
from lm.cli.process import command_line, path_argument, show
from lm.config.kinds import Use
from lm.errors import log
from lm.evaluation.callbacks import keep_last_sample, sample_prompt, sample_text
from lm.exchange.models import find_model
from lm.inference.loaded import load_model
from lm.objectives import objective_of
from lm.runs.folder import RunFolder

Commands = list[list[str]]


def conclude(run: Run) -> None:
    objective = objective_of(RunFolder(run.path).config())
    if run.best_step:
        show(f"Stopped early at step {run.step}. The run stands for its best step.")
    article = "an" if objective.unit[0] in "aeiou" else "a"
    loss = f"{run.val_loss:.4f} nats {article} {objective.unit}"
    show(f"Validation loss at step {run.best_step or run.step}: {loss}.")

    folder = path_argument(run.path)
    commands = _BY_USE[objective.kind.use](run, folder)
    show(f"\nThe run is in {run.path}. Try next:")
    for command in [*commands, ["report", folder]]:
        show(f"  {command_line(*command)}")


def _for_writing(run: Run, folder: str) -> Commands:
    """It also shows a sample."""
    stored = RunFolder(run.path)
    template = stored.template()
    prompt = sample_prompt(stored.config(), template)
    gc.collect()  # The state of training makes room for the sample's model.
    try:
        text = sample_text(load_model(find_model(run.path)), prompt)
    except Exception as error:  # The run is saved, and a model may be too large for one device.
        log.warning("There is no sample: %s", error)
    else:
        show(f"\nA sample:\n\n{prompt}{text}", exact=True)
        keep_last_sample(stored, run.step, run.best_step, prompt, text)
    if template is None:
        return [["sample", folder, *([prompt] if prompt else [])], ["zeroshot", folder, "--demo"]]
    typed = "YOUR INPUT" if len(prompt) > 200 or prompt.startswith("-") else prompt
    # Examples with no columns to fill were conversations.
    asking = ([typed] if typed else []) if template.columns else ["--chat"]
    return [["sample", folder, *asking], ["serve", folder], ["score", folder, "--generate"]]


def _for_filling(run: Run, folder: str) -> Commands:
    table = ["--data", "TABLE", "--column", "NAME", "--label", "NAME"]
    return [
        ["fill", folder, "It was a [MASK] day."],
        ["train", "classify", "--init", folder, *table],
    ]


def _for_classifying(run: Run, folder: str) -> Commands:
    classify = ["classify", folder, "YOUR TEXT"]
    if RunFolder(run.path).config().data.second_column:
        classify += ["--second", "THE OTHER TEXT"]
    return [["score", folder], classify]


_BY_USE: dict[Use | None, Callable[[Run, str], Commands]] = {
    "continue text": _for_writing,
    "fill in [MASK]": _for_filling,
    "classify": _for_classifying,
}
