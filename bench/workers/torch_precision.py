"""The precision in which a PyTorch peer trains on a CPU."""

import os
from typing import Any

import torch


def autocast() -> Any:
    """For a forward pass: bfloat16 where `workbench.peer_environments` asks, and else float32."""
    return torch.autocast("cpu", torch.bfloat16, enabled="BENCH_AUTOCAST" in os.environ)
