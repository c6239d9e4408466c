"""The settings that give a model its shape."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from lm.config.base import (
    MAX_LAYERS,
    MAX_SIZE,
    BelowOne,
    PluggableSection,
    Precision,
    Size,
    by_commas,
)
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
# Those that --init lets a run change, to serve a longer context.
ROPE_KEYS = tuple(
    f"model.{key}"
    for key in ("rope_theta", "rope_scaling", *sorted(set().union(*ROPE_SETTINGS.values())))
)

Family = Literal["causal", "masked", "permutation"]  # GPT's, BERT's and XLNet's
MAX_LABELS = 1000
NOISE = ("dropout", "attention_dropout")  # These act in training alone, so a model may change them.


class ModelConfig(PluggableSection):
    """The model's shape. The defaults are GPT-2 124M."""

    family: Inherited[Family] = "causal"
    """Which tokens each token sees. In a `causal` model, as in GPT, it sees only those before it.
    In a `masked` model (BERT) or a `permutation` model (XLNet), it sees both ways.
    `train.objective` or `--init` sets this for you."""
    layers: Inherited[Annotated[int, Field(gt=0, le=MAX_LAYERS)]] = 12
    """The number of blocks. In an encoder-decoder, these are the decoder's."""
    encoder_layers: Inherited[Annotated[int, Field(ge=0, le=MAX_LAYERS)]] = 0
    """The number of blocks in the encoder, to which each of the decoder's blocks also attends. 0
    means no encoder, except under the `seq2seq` objective, which then uses `model.layers`."""
    start_id: Inherited[NonNegativeInt | None] = None
    """The id of the decoder's first input, in an encoder-decoder. If unset, it is the end token."""
    width: Inherited[Size] = 768
    """The size of each token's vector in the residual stream."""
    heads: Inherited[Size] = 12
    """The number of attention heads for queries."""
    kv_heads: Inherited[Size | None] = None
    """The number of heads for keys and values. Fewer than `model.heads` gives grouped-query
    attention. If unset, the two are equal."""
    head_size: Inherited[Size | None] = None
    """The size of each attention head. If unset, it is the width divided by the heads."""
    hidden: Inherited[Size | None] = None
    """The inner size of the feed-forward layer. If unset, it is four times the width."""
    context: Inherited[Annotated[int, Field(ge=2, le=MAX_SIZE)]] = 1024
    """The most tokens that the model sees at once. An encoder-decoder sees this many on each
    side. With `--init`, it may be shorter than the model's own, or under rotary positions,
    longer."""
    vocab_size: Inherited[Size | None] = None
    """The number of rows in the embedding. If unset, it follows from the tokenizer. Rows beyond the
    tokenizer's are never sampled."""
    similarity: Inherited[Literal["scaled_dot", "dot", "general", "additive", "gaussian"]] = (
        "scaled_dot"
    )
    """The function that scores a query against a key in attention."""
    positions: Inherited[
        Literal["learned", "rotary", "sinusoidal", "sinusoidal_concat", "relative", "none"]
    ] = "learned"
    """How the model learns where each token stands. `relative` is XLNet's way, which a causal model
    cannot use."""
    token_types: Inherited[Annotated[int, Field(ge=0, le=1024)]] = 0
    """The number of rows in an embedding that says which text of a pair a token belongs to. BERT
    has 2, and 0 means no such embedding."""
    rotary_fraction: Inherited[Annotated[float, Field(gt=0, le=1)]] = 1.0
    """The share of each head's features that rotary positions turn, from the first one on. Pythia
    turns a quarter."""
    rope_theta: Inherited[PositiveFloat] = 10_000.0
    """The base of the angles by which rotary positions turn each pair of features."""
    rope_scaling: Inherited[Literal["none", "linear", "llama3", "yarn"]] = "none"
    """How the rotary angles are slowed, to serve a longer context. `linear` slows every pair of
    features, while `llama3` and `yarn` spare those that turn fast."""
    rope_factor: Inherited[PositiveFloat] = 1.0
    """How many times slower `model.rope_scaling` makes the angles. With `--init`, the default is
    the new context divided by the model's own."""
    rope_original_context: Inherited[Size | None] = None
    """The context before scaling. The `llama3` and `yarn` scalings need it."""
    rope_low_freq_factor: Inherited[PositiveFloat] = 1.0
    """Under `llama3`, a pair that turns fewer times than this in the original context is slowed in
    full."""
    rope_high_freq_factor: Inherited[PositiveFloat] = 4.0
    """Under `llama3`, a pair that turns more times than this in the original context is left
    alone."""
    rope_beta_slow: Inherited[PositiveFloat] = 1.0
    """Under `yarn`, a pair that turns fewer times than this in the original context is slowed in
    full."""
    rope_beta_fast: Inherited[PositiveFloat] = 32.0
    """Under `yarn`, a pair that turns more times than this in the original context is left
    alone."""
    rope_truncate: Inherited[bool] = True
    """Under `yarn`, whether the ramp between the slowed and the untouched pairs starts and ends at
    whole pairs."""
    rope_attention_factor: Inherited[PositiveFloat | None] = None
    """Under `yarn`, the factor on queries and keys. If unset, it is 1 + 0.1
    ln(`model.rope_factor`)."""
    norm: Inherited[Literal["layer", "rms"]] = "layer"
    """The kind of normalisation: LayerNorm or RMSNorm."""
    norm_position: Inherited[Literal["pre", "post"]] = "pre"
    """Where each norm stands. `pre` puts it before each sublayer. `post` puts it after each
    residual sum ("Add & Norm"), and leaves out the final norm."""
    parallel_block: Inherited[bool] = False
    """Whether attention and the feed-forward layer both read the block's input, as in Pythia,
    instead of running one after the other."""
    norm_eps: Inherited[PositiveFloat] = 1e-5
    """The small number that a norm adds to the variance."""
    qk_norm: Inherited[bool] = False
    """Whether queries and keys pass through an RMSNorm before they are rotated."""
    value_embeddings: Inherited[bool] = False
    """Whether each token has a second vector, which every attention layer adds to its values.
    `--fastest` turns it on. No stock architecture has it, so such a model cannot be exported."""
    mask: Inherited[str] = "none"
    """A plug-in's rule that hides more tokens from attention, such as a sliding window. It holds
    wherever the model runs."""
    feed_forward: Inherited[str] = "mlp"
    """The kind of feed-forward layer in each block. A plug-in can add one, such as a mixture of
    experts."""
    activation: Inherited[Literal["gelu", "swiglu", "relu", "gelu_erf", "silu"]] = "gelu"
    """The feed-forward layer's activation. `gelu` is GPT-2's tanh approximation, and `gelu_erf` is
    the exact function. `swiglu` adds a third matrix as a gate."""
    bias: Inherited[bool] = True
    """Whether the projections and LayerNorm have biases."""
    qkv_bias: Inherited[bool | None] = None
    """Whether the query, key and value projections have biases. If unset, it follows `model.bias`.
    Qwen2 has these biases and no others."""
    mlp_bias: Inherited[bool | None] = None
    """Whether the feed-forward layer has biases. If unset, it follows `model.bias`."""
    tied_head: Inherited[bool] = True
    """Whether the embedding's matrix also makes the logits."""
    head_bias: Inherited[bool] = False
    """Whether a bias is added to the logits."""
    head_transform: Inherited[bool] = False
    """Whether a dense layer, an activation and a norm come before the logits, as in BERT."""
    lm_head: Inherited[bool] = True
    """Whether the model has a head that predicts tokens. Some imported models come without one."""
    labels: Inherited[
        Annotated[
            tuple[str, ...], Field(max_length=MAX_LABELS), pydantic.BeforeValidator(by_commas)
        ]
    ] = ()
    """A classifier's labels, in order. If empty, they are those of its training table, sorted."""
    scale_embeddings: Inherited[bool] = False
    """Whether each token's vector is multiplied by the square root of its size."""
    embedding_norm: Inherited[bool] = False
    """Whether each token's vector passes through an RMSNorm, which makes a large learning rate safe
    for the embedding."""
    input_norm: Inherited[bool] = False
    """Whether the sum of the embeddings passes through a norm, as in BERT."""
    zero_init: Inherited[bool] = False
    """Whether the output projections and an untied head start at zero, with the other weights at a
    scale to suit. If false, the weights start as GPT-2's do."""
    head_std: Inherited[NonNegativeFloat | None] = None
    """The standard deviation that an untied head starts with. If unset, it follows from
    `model.zero_init`."""
    neighbour_init: Inherited[bool | None] = None
    """Whether each attention head starts by attending to a token one or two places away, so that
    the model learns sooner. It needs `learned`, `rotary` or `relative` positions. If unset, it is
    on for a new BERT or XLNet, and for a new GPT with rotary positions and `model.zero_init`."""
    dropout: Fixed[BelowOne] = 0.0
    """The rate of dropout on embeddings, attention weights and residual branches."""
    attention_dropout: Fixed[BelowOne | None] = None
    """The rate of dropout on attention weights alone. If unset, it follows `model.dropout`. The
    fused attention kernels need 0."""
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

    def room_after(self, prompt_tokens: int) -> int:
        """How many tokens can be generated before the context is full. A source takes none."""
        return self.context if self.encoder_layers else self.context + 1 - prompt_tokens

    def has_the_head_of(self, other: "ModelConfig") -> bool:
        return (self.labels, self.predicts_tokens) == (other.labels, other.predicts_tokens)

    def safe_precision(self, precision: Precision) -> Precision:
        """For pretrained weights. Pythia's own give worse results in bfloat16, on any device."""
        is_pythia = self.parallel_block and self.rotary_fraction < 1
        return "float32" if precision == "auto" and is_pythia else precision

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
    def sees_ahead(self) -> bool:
        """Whether any of its self-attention may read later tokens, as an encoder's does."""
        return not self.is_causal or self.encoder_layers > 0

    @property
    def predicts_tokens(self) -> bool:
        """A classifier has given up that head, and some imported models come without one."""
        return self.lm_head and not self.labels

    @property
    def can_lengthen_context(self) -> bool:
        """Rotary positions have no table, and fine-tuning adapts a model to the new distances."""
        return self.positions == "rotary"

    @property
    def can_aim_heads(self) -> bool:
        """For `neighbour_init`. A head needs room for a sine and a cosine, beside the token."""
        has_waves = self.positions in ("learned", "rotary", "relative")
        return has_waves and self.head_width >= 2 and self.width > 2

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
        return self.blocks + self.layers if self.encoder_layers else self.blocks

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
    def rotary_width(self) -> int:
        """How many of a head's features are turned. It is rounded down, as in GPT-NeoX."""
        return int(self.head_width * self.rotary_fraction)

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
        if self.positions == "sinusoidal_concat":
            return self.width - self.width // 4
        return self.width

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
        if self.parallel_block and (self.norm_position != "pre" or self.encoder_layers):
            raise ValueError("model.parallel_block needs model.norm_position=pre, and no encoder")
        if self.start_id is not None and self.start_id >= (self.vocab_size or MAX_SIZE):
            raise ValueError(f"model.start_id ({self.start_id}) is beyond the vocabulary")
        if self.positions == "sinusoidal_concat" and self.width < 4:
            raise ValueError("concatenated positions need a model.width of at least 4")
        if self.neighbour_init and not self.can_aim_heads:
            raise ValueError(
                "model.neighbour_init needs learned, rotary or relative positions, a "
                "model.head_size of at least 2, and a model.width of at least 3"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_family(self) -> Self:
        if self.positions == "relative":
            if self.key_heads != self.heads or self.similarity != "scaled_dot":
                raise ValueError("relative positions take no model.kv_heads or model.similarity")
            if self.width % 2:
                raise ValueError("relative positions need an even model.width")
        if self.mask != "none" and self.family == "permutation":
            # A hidden token does not see itself, so the rule could leave it nothing to see.
            raise ValueError("a permutation model takes no model.mask")
        if self.value_embeddings and self.sees_ahead:
            raise ValueError("model.value_embeddings is for a causal model with no encoder")
        if len(self.labels) == 1 or len(set(self.labels)) < len(self.labels):
            raise ValueError("model.labels needs two or more, each named once")
        return self

    @pydantic.model_validator(mode="after")
    def _check_rotary_width(self) -> Self:
        if self.positions != "rotary":
            if self.rotary_fraction != 1:
                raise ValueError("model.rotary_fraction needs model.positions=rotary")
        elif self.rotary_fraction == 1 and self.head_width % 2:
            raise ValueError(
                f"rotary positions need an even model.head_size, not {self.head_width}"
            )
        elif self.rotary_width == 0 or self.rotary_width % 2:
            raise ValueError(
                f"model.rotary_fraction ({self.rotary_fraction}) turns {self.rotary_width} of a "
                f"head's {self.head_width} features, and that must be an even number above 0"
            )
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
