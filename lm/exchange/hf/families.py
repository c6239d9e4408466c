"""Transformers' architectures as settings of our stack: their keys, and their tensors' names."""

from dataclasses import replace

from lm.config.model import ModelConfig
from lm.exchange.hf.architecture import Architecture

_ALL_HAVE = {"similarity": "scaled_dot", "norm_position": "pre", "scale_embeddings": False}
_ALL_HAVE |= {"head_bias": False}
_NOT_BERT = {"token_types": 0, "input_norm": False, "head_transform": False}
_ALL_HAVE |= _NOT_BERT

GPT2 = Architecture(
    model_type="gpt2",
    class_name="GPT2LMHeadModel",
    sizes={
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "hidden": ("n_inner", None),
        "context": ("n_positions", 1024),
        "vocab_size": ("vocab_size", 50257),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tied_head": ("tie_word_embeddings", True),
    },
    layout=_ALL_HAVE
    | {"positions": "learned", "norm": "layer", "activation": "gelu", "qk_norm": False},
    biases={"bias": True},
    only={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "reorder_and_upcast_attn": (False, True),  # Our scores are always float32.
    },
    prefix="transformer.",
    outer={"wte": "tokens", "wpe": "positions", "ln_f": "final_norm", "lm_head": "head"},
    blocks="h",
    inner={
        "ln_1": ("attention_norm",),
        "attn.c_attn": ("attention.query", "attention.key", "attention.value"),
        "attn.c_proj": ("attention.output",),
        "ln_2": ("feed_forward_norm",),
        "mlp.c_fc": ("feed_forward.up",),
        "mlp.c_proj": ("feed_forward.down",),
    },
    buffers=("attn.bias", "attn.masked_bias"),
    transposed=False,
)

LLAMA = Architecture(
    model_type="llama",
    class_name="LlamaForCausalLM",
    sizes={
        "layers": ("num_hidden_layers", 32),
        "width": ("hidden_size", 4096),
        "heads": ("num_attention_heads", 32),
        "kv_heads": ("num_key_value_heads", None),
        "head_size": ("head_dim", None),
        "hidden": ("intermediate_size", 11008),
        "context": ("max_position_embeddings", 2048),
        "vocab_size": ("vocab_size", 32000),
        "rope_theta": ("rope_theta", 10_000.0),
        "norm_eps": ("rms_norm_eps", 1e-6),
        "bias": ("attention_bias", False),
        "mlp_bias": ("mlp_bias", False),
        "tied_head": ("tie_word_embeddings", False),
    },
    layout=_ALL_HAVE
    | {"positions": "rotary", "norm": "rms", "activation": "swiglu", "qk_norm": False},
    biases={},
    only={"hidden_act": ("silu", "swish")},
    prefix="model.",
    outer={"embed_tokens": "tokens", "norm": "final_norm", "lm_head": "head"},
    blocks="layers",
    inner={
        "input_layernorm": ("attention_norm",),
        **{
            f"self_attn.{n[0]}_proj": (f"attention.{n}",)
            for n in ("query", "key", "value", "output")
        },
        **{f"self_attn.{n[0]}_norm": (f"attention.{n}_norm",) for n in ("query", "key")},
        "post_attention_layernorm": ("feed_forward_norm",),
        **{f"mlp.{n}_proj": (f"feed_forward.{n}",) for n in ("gate", "up", "down")},
    },
    buffers=("self_attn.rotary_emb.inv_freq",),
    transposed=True,
)

_UNBIASED = {key: theirs for key, theirs in LLAMA.sizes.items() if not key.endswith("bias")}

QWEN2 = replace(
    LLAMA,
    model_type="qwen2",
    class_name="Qwen2ForCausalLM",
    sizes=_UNBIASED
    | {
        "kv_heads": ("num_key_value_heads", 32),
        "hidden": ("intermediate_size", 22016),
        "context": ("max_position_embeddings", 32768),
        "vocab_size": ("vocab_size", 151936),
    },
    biases={"bias": False, "qkv_bias": True},
)

QWEN3 = replace(
    LLAMA,
    model_type="qwen3",
    class_name="Qwen3ForCausalLM",
    sizes={**QWEN2.sizes, "head_size": ("head_dim", 128), "bias": LLAMA.sizes["bias"]},
    layout={**LLAMA.layout, "qk_norm": True},
    biases={"mlp_bias": False},
)

MISTRAL = replace(  # Without its sliding window it is a Llama, and is exported as one.
    LLAMA,
    model_type="mistral",
    class_name="MistralForCausalLM",
    sizes=_UNBIASED
    | {
        "kv_heads": ("num_key_value_heads", 8),
        "hidden": ("intermediate_size", 14336),
        "context": ("max_position_embeddings", 131072),
    },
    biases={"bias": False},
)

_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "output"}

MARIAN = Architecture(  # `marian.py` has what a table cannot say of it.
    model_type="marian",
    class_name="MarianMTModel",
    sizes={
        "layers": ("decoder_layers", 12),
        "encoder_layers": ("encoder_layers", 12),
        "width": ("d_model", 1024),
        "heads": ("decoder_attention_heads", 16),
        "hidden": ("decoder_ffn_dim", 4096),
        "context": ("max_position_embeddings", 1024),
        "vocab_size": ("vocab_size", 58101),
        "scale_embeddings": ("scale_embedding", False),
        "start_id": ("decoder_start_token_id", 58100),
    },
    layout={"similarity": "scaled_dot", "norm_position": "post", "positions": "sinusoidal"}
    | {"norm": "layer", "norm_eps": 1e-5, "qk_norm": False}
    | {"tied_head": True, "embedding_norm": False, **_NOT_BERT},
    biases={"bias": True, "head_bias": True},
    only={"share_encoder_decoder_embeddings": (True,), "tie_word_embeddings": (True,)},
    prefix="model.",
    outer={"shared": "tokens", "lm_head": "head"},
    blocks="decoder.layers",
    encoder_blocks="encoder.layers",
    inner={
        **{f"self_attn.{a}": (f"attention.{b}",) for a, b in _PROJECTIONS.items()},
        "self_attn_layer_norm": ("attention_norm",),
        **{f"encoder_attn.{a}": (f"cross.attention.{b}",) for a, b in _PROJECTIONS.items()},
        "encoder_attn_layer_norm": ("cross.norm",),
        "fc1": ("feed_forward.up",),
        "fc2": ("feed_forward.down",),
        "final_layer_norm": ("feed_forward_norm",),
    },
    buffers=(),
    transposed=True,
)

_BOTH_SIDES = {"similarity": "scaled_dot", "norm_position": "post", "norm": "layer"} | {
    **dict.fromkeys(("qk_norm", "scale_embeddings", "embedding_norm"), False),
    "tied_head": True,
}


def _layer(theirs: str, ours: str, weight: str = "kernel") -> dict[str, str]:
    return {f"{theirs}.weight": f"{ours}.{weight}", f"{theirs}.bias": f"{ours}.bias"}


BERT = Architecture(  # `bidirectional.py` has what a table cannot say of it, and of XLNet.
    model_type="bert",
    class_name="BertForMaskedLM",
    sizes={
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "hidden": ("intermediate_size", 3072),
        "context": ("max_position_embeddings", 512),
        "vocab_size": ("vocab_size", 30522),
        "token_types": ("type_vocab_size", 2),
        "norm_eps": ("layer_norm_eps", 1e-12),
    },
    layout=_BOTH_SIDES
    | {"family": "masked", "positions": "learned", "input_norm": True, "head_transform": True},
    biases={"bias": True, "head_bias": True},
    only={
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "tie_word_embeddings": (True,),
    },
    prefix="bert.",
    outer={
        "embeddings.word_embeddings": "tokens",
        "embeddings.position_embeddings": "positions",
        "embeddings.token_type_embeddings": "types",
        "embeddings.LayerNorm": "input_norm",
    },
    blocks="encoder.layer",
    inner={
        **{f"attention.self.{n}": (f"attention.{n}",) for n in ("query", "key", "value")},
        "attention.output.dense": ("attention.output",),
        "attention.output.LayerNorm": ("attention_norm",),
        "intermediate.dense": ("feed_forward.up",),
        "output.dense": ("feed_forward.down",),
        "output.LayerNorm": ("feed_forward_norm",),
    },
    buffers=(),
    transposed=True,
    others=_layer("pooler.dense", "classifier.pooler"),
    heads={
        **_layer("cls.predictions.transform.dense", "head_transform.dense"),
        **_layer("cls.predictions.transform.LayerNorm", "head_transform.norm", "scale"),
        "cls.predictions.bias": "head_bias",
        "cls.predictions.decoder.bias": "head_bias",
        "cls.predictions.decoder.weight": "head.embedding",
        "classifier.weight": "classifier.labels.embedding",
        "classifier.bias": "classifier.bias",
    },
)

XLNET = Architecture(
    model_type="xlnet",
    class_name="XLNetLMHeadModel",
    sizes={
        "layers": ("n_layer", 24),
        "width": ("d_model", 1024),
        "heads": ("n_head", 16),
        "hidden": ("d_inner", 4096),
        "context": ("lm_context", 512),  # It has no limit of its own.
        "vocab_size": ("vocab_size", 32000),
        "norm_eps": ("layer_norm_eps", 1e-12),
    },
    layout=_BOTH_SIDES | {"family": "permutation", "positions": "relative", **_NOT_BERT},
    biases={"bias": True, "head_bias": True},
    only={
        "attn_type": ("bi",),
        "bi_data": (False,),
        "clamp_len": (-1, 0),
        "tie_word_embeddings": (True,),
    },
    prefix="transformer.",
    outer={"word_embedding": "tokens"},
    blocks="layer",
    inner={
        "rel_attn.layer_norm": ("attention_norm",),
        "ff.layer_1": ("feed_forward.up",),
        "ff.layer_2": ("feed_forward.down",),
        "ff.layer_norm": ("feed_forward_norm",),
    },
    buffers=(),
    transposed=True,
    others={"mask_emb": "blank.embedding"},
    inner_others={
        **{f"rel_attn.{a[0]}": f"attention.{b}.kernel" for a, b in _PROJECTIONS.items()},
        "rel_attn.r": "attention.relative.project.kernel",
        "rel_attn.r_w_bias": "attention.relative.content_bias",
        "rel_attn.r_r_bias": "attention.relative.position_bias",
        "rel_attn.r_s_bias": "attention.relative.type_bias",
        "rel_attn.seg_embed": "attention.relative.types",
    },
    heads={
        "lm_loss.bias": "head_bias",
        "lm_loss.weight": "head.embedding",
        **_layer("sequence_summary.summary", "classifier.pooler"),
        "logits_proj.weight": "classifier.labels.embedding",
        "logits_proj.bias": "classifier.bias",
    },
)

_ALL = (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MARIAN, BERT, XLNET)
BY_TYPE = {kind.model_type: kind for kind in _ALL}


def architecture_of(config: ModelConfig) -> Architecture:
    """The nearest one, which may still be unable to express `config`."""
    if config.encoder_layers:
        return MARIAN
    if not config.is_causal:
        return BERT if config.family == "masked" else XLNET
    if config.positions == "learned" or (config.positions != "rotary" and config.norm == "layer"):
        return GPT2
    if config.qk_norm:
        return QWEN3
    return QWEN2 if config.has_qkv_bias and not (config.bias or config.has_mlp_bias) else LLAMA
