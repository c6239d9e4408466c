"""Checkpoints: named arrays, which Orbax writes and reads shard by shard.

`manifest.py` says whose one is and whether it is intact, `save.py` and `load.py` move its arrays,
and `folder.py` looks after all of a run's.
"""

from collections.abc import Mapping

import numpy as np

Arrays = Mapping[str, np.ndarray]  # whole, in a host's memory
