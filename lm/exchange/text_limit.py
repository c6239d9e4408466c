"""How many tokens of a text a classifier reads: as many as in training, wherever it goes."""

from pathlib import Path

from lm.config.model import ModelConfig
from lm.files import read_json
from lm.runs.folder import RunFolder


def of_run(run: RunFolder) -> ModelConfig:
    config = run.config()
    if not config.model.labels:
        return config.model
    limit = config.longest_input
    if "train.row_length" in run.record().request.keys:  # Otherwise, the rows grew to fit.
        limit = min(limit, config.sequence_length)
    return config.model.model_copy(update={"text_limit": limit})


def of_folder(config: ModelConfig, folder: Path) -> ModelConfig:
    """Transformers cuts a text at its tokenizer's `model_max_length`."""
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if config.labels and path.exists() else None
    limit = settings.get("model_max_length") if isinstance(settings, dict) else None
    if not isinstance(limit, int) or not 0 < limit < config.context:
        return config
    return config.model_copy(update={"text_limit": limit})
