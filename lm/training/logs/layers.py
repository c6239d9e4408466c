"""Writing the layers' sizes that each step returns under `log.layers`."""

import jax
import numpy as np

from lm.config.schema import Config
from lm.model.sizes import layer_depths
from lm.runs.folder import RunFolder
from lm.runs.layer_log import StepSizes, by_layer, layer_row
from lm.runs.metrics import MetricsLog
from lm.runtime import hosts
from lm.training.layer_sizes import SquaredSizes


class LayerLog:
    """With the setting off, it still drops the rows of steps that will be run again."""

    def __init__(self, config: Config, run: RunFolder, last_step: int):
        self._kinds = list(layer_depths(config.model)) if config.log.layers else []
        has_file = hosts.is_first() and (config.log.layers or run.layers.exists())
        self._file = MetricsLog(run.layers if has_file else None, last_step, every_step=False)

    def record(self, step: int, loss: float, squares: SquaredSizes) -> dict[str, float]:
        """Returns the same sizes for the trackers, as in `gradient/blocks.3.attention`."""
        if not (self._kinds and hosts.is_first()):
            return {}
        sizes: StepSizes = {
            figure: {kind: np.sqrt(by_kind[kind]).tolist() for kind in self._kinds}
            for figure, by_kind in jax.device_get(squares)._asdict().items()
        }
        self._file.record(layer_row(step, loss, sizes))
        return {
            f"{figure}/{layer}": size
            for figure, by_kind in sizes.items()
            for layer, size in by_layer(by_kind)
        }

    def close(self) -> None:
        self._file.close()
