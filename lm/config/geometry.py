"""What the layers below an objective need to know of its batches."""

from dataclasses import dataclass
from typing import Literal

# What a batch's mask hides: only later tokens; other documents too; only padding; or any pattern.
MaskKind = Literal["causal", "documents", "padding", "dense"]


@dataclass(frozen=True)
class Geometry:
    """The sizes of one row of a batch, in tokens. Kernels and the plan go by these."""

    window: int  # of the corpus. The objective may put special tokens around them.
    stream_length: int  # that the blocks compute
    predictions: int  # at most
    mask: MaskKind
    classes: int | None = None  # among which a prediction chooses, if it is not of a token
    sides: int = 1  # An encoder-decoder's row has these sizes twice: for sources, and for targets.
    has_prompts: bool = False  # Many of its places are not scored, and so need no logits.

    @property
    def has_segments(self) -> bool:
        return self.mask in ("documents", "padding")
