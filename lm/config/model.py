"""The settings that give a model its shape."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from lm.config.base import MAX_LAYERS, MAX_SIZE, BelowOne, PluggableSection, Size, by_commas
from lm.config.rules import Fixed, Inherited
from lm.errors import some

# The settings that each kind of `model.rope_scaling` reads.
_STRETCH = ("rope_factor", "rope_original_context")
ROPE_SETTINGS: dict[str, tuple[str, ...]] = {
    "none": (),
    "linear": ("rope_factor",),
    "llama3": (*_STRETCH, "rope_low_freq_factor", "rope_high_freq_factor"),
    "yarn": (
        *_STRETCH,
        "rope_beta_slow",
        "rope_beta_fast",
        "rope_truncate",
        "rope_attention_factor",
    ),
}

Family = Literal["causal", "masked", "permutation"]  # GPT's, BERT's and XLNet's
MAX_LABELS = 1000
NOISE = ("dropout", "attention_dropout")  # These act in training alone, so a model may change them.


class ModelConfig(PluggableSection):
    """The model's shape. The defaults are GPT-2 124M."""

    family: Inherited[Family] = "causal"
    layers: Inherited[Annotated[int, Field(gt=0, le=MAX_LAYERS)]] = 12
    encoder_layers: Inherited[Annotated[int, Field(ge=0, le=MAX_LAYERS)]] = 0
    start_id: Inherited[NonNegativeInt | None] = None
    width: Inherited[Size] = 768
    heads: Inherited[Size] = 12
    kv_heads: Inherited[Size | None] = None
    head_size: Inherited[Size | None] = None
    hidden: Inherited[Size | None] = None
    context: Inherited[Annotated[int, Field(ge=2, le=MAX_SIZE)]] = 1024
    vocab_size: Inherited[Size | None] = None
    similarity: Inherited[Literal["scaled_dot", "dot", "general", "additive", "gaussian"]] = (
        "scaled_dot"
    )
    positions: Inherited[
        Literal["learned", "rotary", "sinusoidal", "sinusoidal_concat", "relative", "none"]
    ] = "learned"
    token_types: Inherited[Annotated[int, Field(ge=0, le=1024)]] = 0
    rope_theta: Inherited[PositiveFloat] = 10_000.0
    rope_scaling: Inherited[Literal["none", "linear", "llama3", "yarn"]] = "none"
    rope_factor: Inherited[PositiveFloat] = 1.0
    rope_original_context: Inherited[Size | None] = None
    rope_low_freq_factor: Inherited[PositiveFloat] = 1.0
    rope_high_freq_factor: Inherited[PositiveFloat] = 4.0
    rope_beta_slow: Inherited[PositiveFloat] = 1.0
    rope_beta_fast: Inherited[PositiveFloat] = 32.0
    rope_truncate: Inherited[bool] = True
    rope_attention_factor: Inherited[PositiveFloat | None] = None
    norm: Inherited[Literal["layer", "rms"]] = "layer"
    norm_position: Inherited[Literal["pre", "post"]] = "pre"
    norm_eps: Inherited[PositiveFloat] = 1e-5
    qk_norm: Inherited[bool] = False
    activation: Inherited[Literal["gelu", "swiglu", "relu", "gelu_erf", "silu"]] = "gelu"
    bias: Inherited[bool] = True
    qkv_bias: Inherited[bool | None] = None
    mlp_bias: Inherited[bool | None] = None
    tied_head: Inherited[bool] = True
    head_bias: Inherited[bool] = False
    head_transform: Inherited[bool] = False
    lm_head: Inherited[bool] = True
    labels: Inherited[
        Annotated[
            tuple[str, ...], Field(max_length=MAX_LABELS), pydantic.BeforeValidator(by_commas)
        ]
    ] = ()
    scale_embeddings: Inherited[bool] = False
    embedding_norm: Inherited[bool] = False
    input_norm: Inherited[bool] = False
    zero_init: Inherited[bool] = False
    head_std: Inherited[NonNegativeFloat | None] = None
    dropout: Fixed[BelowOne] = 0.0
    attention_dropout: Fixed[BelowOne | None] = None
    # No setting: a stored classifier knows how many tokens of a text it was trained on.
    text_limit: int | None = Field(default=None, exclude=True)

    def shallow(self) -> Self:
        """With one block in each stack, which stands for all."""
        return self.model_copy(update={"layers": 1, "encoder_layers": min(1, self.encoder_layers)})

    def copies_of(self, parameter: str) -> int:
        """How many parameters one of the shallow model's stands for."""
        if parameter.startswith("encoder.blocks."):
            return self.encoder_layers
        return self.layers if parameter.startswith("blocks.") else 1

    def first_input(self, end_id: int) -> int:
        """The id that stands before each target of an encoder-decoder."""
        return end_id if self.start_id is None else self.start_id

    @property
    def longest_text(self) -> int:
        """In tokens, with the special ones. A classifier cuts a longer one."""
        return self.text_limit or self.context

    @property
    def is_causal(self) -> bool:
        return self.family == "causal"

    @property
    def predicts_tokens(self) -> bool:
        """A classifier has given up that head, and some imported models come without one."""
        return self.lm_head and not self.labels

    @property
    def depth(self) -> str:
        """In words, for a plan or a card."""
        layers = some(self.layers, "layer")
        if self.encoder_layers:
            return f"{layers} in the decoder and {self.encoder_layers} in the encoder"
        return layers

    @property
    def blocks(self) -> int:
        return self.layers + self.encoder_layers

    @property
    def attention_layers(self) -> int:
        """With an encoder, each of the decoder's blocks has two."""
        return self.blocks + self.layers * (self.encoder_layers > 0)

    @property
    def attention_dropout_rate(self) -> float:
        return self.dropout if self.attention_dropout is None else self.attention_dropout

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def hidden_width(self) -> int:
        return self.hidden or 4 * self.width

    @property
    def has_qkv_bias(self) -> bool:
        return self.has_output_bias if self.qkv_bias is None else self.qkv_bias

    @property
    def has_output_bias(self) -> bool:
        """Relative attention brings biases of its own, and its projections have none."""
        return self.bias and self.positions != "relative"

    @property
    def has_mlp_bias(self) -> bool:
        return self.bias if self.mlp_bias is None else self.mlp_bias

    @property
    def token_width(self) -> int:
        """Of a token's own vector. Concatenated sinusoids take a quarter of the width."""
        return self.width - self.width // 4 * (self.positions == "sinusoidal_concat")

    @pydantic.model_validator(mode="after")
    def _check_shapes(self) -> Self:
        if self.head_size is None and self.width % self.heads:
            raise ValueError(
                f"model.width ({self.width}) must be a multiple of model.heads ({self.heads}), "
                "unless model.head_size is set"
            )
        if self.heads % self.key_heads:
            raise ValueError(
                f"model.heads ({self.heads}) must be a multiple of model.kv_heads ({self.kv_heads})"
            )
        if self.positions == "rotary" and self.head_width % 2:
            raise ValueError(
                f"rotary positions need an even model.head_size, not {self.head_width}"
            )
        if self.start_id is not None and self.start_id >= (self.vocab_size or MAX_SIZE):
            raise ValueError(f"model.start_id ({self.start_id}) is beyond the vocabulary")
        if self.positions == "sinusoidal_concat" and self.width < 4:
            raise ValueError("concatenated positions need a model.width of at least 4")
        return self

    @pydantic.model_validator(mode="after")
    def _check_family(self) -> Self:
        if self.positions == "relative":
            if self.key_heads != self.heads or self.similarity != "scaled_dot":
                raise ValueError("relative positions take no model.kv_heads or model.similarity")
            if self.width % 2:
                raise ValueError("relative positions need an even model.width")
        if len(self.labels) == 1 or len(set(self.labels)) < len(self.labels):
            raise ValueError("model.labels needs two or more, each named once")
        return self

    @pydantic.model_validator(mode="after")
    def _check_rope_scaling(self) -> Self:
        kind, needed = self.rope_scaling, ROPE_SETTINGS[self.rope_scaling]
        if kind != "none" and self.positions != "rotary":
            raise ValueError("model.rope_scaling needs model.positions=rotary")
        for key in sorted(set().union(*ROPE_SETTINGS.values()).difference(needed)):
            if getattr(self, key) != ModelConfig.model_fields[key].default:
                raise ValueError(f"model.{key} has no effect with model.rope_scaling={kind}")
        if "rope_original_context" in needed and self.rope_original_context is None:
            raise ValueError(f"model.rope_scaling={kind} needs model.rope_original_context")
        if self.rope_high_freq_factor < self.rope_low_freq_factor:
            raise ValueError("model.rope_high_freq_factor is below model.rope_low_freq_factor")
        if self.rope_beta_fast < self.rope_beta_slow:
            raise ValueError("model.rope_beta_fast is below model.rope_beta_slow")
        if kind == "yarn" and self.rope_theta <= 1:
            raise ValueError("model.rope_scaling=yarn needs a model.rope_theta above 1")
        return self
