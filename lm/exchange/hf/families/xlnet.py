"""XLNet."""

from collections.abc import Mapping, Sequence

from lm.config.kinds import PERMUTATION
from lm.config.model import ModelConfig
from lm.exchange.hf.families.base import Weight
from lm.exchange.hf.families.bidirectional import Bidirectional
from lm.exchange.hf.keys import ConfigJson, Keys, Settings
from lm.exchange.settings import Unmet
from lm.tokenizer.base import Tokenizer

# How its classifier must read a text to be ours.
_SUMMARY = {"summary_type": "last", "summary_use_proj": True, "summary_activation": "tanh"}
# Its attention holds bare tensors, and no modules.
_ATTENTION = {
    "rel_attn.q": "attention.query.kernel",
    "rel_attn.k": "attention.key.kernel",
    "rel_attn.v": "attention.value.kernel",
    "rel_attn.o": "attention.output.kernel",
    "rel_attn.r": "attention.relative.project.kernel",
    "rel_attn.r_w_bias": "attention.relative.content_bias",
    "rel_attn.r_r_bias": "attention.relative.position_bias",
    "rel_attn.r_s_bias": "attention.relative.type_bias",
    "rel_attn.seg_embed": "attention.relative.types",
}
_BLANK = "blank.embedding"


class Xlnet(Bidirectional):
    model_type = "xlnet"
    class_name = "XLNetLMHeadModel"
    kind = PERMUTATION
    sizes = {
        "layers": ("n_layer", 24),
        "width": ("d_model", 1024),
        "heads": ("n_head", 16),
        "hidden": ("d_inner", 4096),
        "context": ("lm_context", 512),  # It has no limit of its own.
        "vocab_size": ("vocab_size", 32000),
        "norm_eps": ("layer_norm_eps", 1e-12),
    }
    fixed = {**Bidirectional.fixed, "family": "permutation", "positions": "relative"}
    activation_key = "ff_activation"
    only = {
        "attn_type": ("bi",),
        "bi_data": (False,),
        "clamp_len": (-1, 0),
        "tie_word_embeddings": (True,),
    }
    second_names = {
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "num_hidden_layers": "layers",
        "n_token": "vocab_size",
    }

    prefix = "transformer."
    outer = {"word_embedding": "tokens"}
    blocks = "layer"
    inner = {
        "rel_attn.layer_norm": ("attention_norm",),
        "ff.layer_1": ("feed_forward.up",),
        "ff.layer_2": ("feed_forward.down",),
        "ff.layer_norm": ("feed_forward_norm",),
    }
    heads = {
        "lm_loss.bias": "head_bias",
        "lm_loss.weight": "head.embedding",
        "sequence_summary.summary.weight": "classifier.pooler.kernel",
        "sequence_summary.summary.bias": "classifier.pooler.bias",
        "logits_proj.weight": "classifier.labels.embedding",
        "logits_proj.bias": "classifier.bias",
    }

    def head_settings(self, theirs: ConfigJson) -> Settings:
        ours = super().head_settings(theirs)
        if ours.get("labels"):
            for key, implemented in _SUMMARY.items():
                if theirs.get(key, implemented) != implemented:
                    raise theirs.lacking(key, theirs.get(key))
        return ours

    def unmet(self, config: ModelConfig) -> list[Unmet]:
        unmet = super().unmet(config)
        if config.has_qkv_bias:
            unmet.append(Unmet("qkv_bias", True, False))
        return unmet

    def config_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        own = {"dropout": config.dropout, "use_mems_eval": False}
        return super().config_keys(config, tokenizer) | _SUMMARY | own

    def tensor_names(self, config: ModelConfig) -> dict[str, list[str]]:
        names = super().tensor_names(config) | {"mask_emb": [_BLANK]}
        for n in range(config.layers):
            for tensor, parameter in _ATTENTION.items():
                names[f"{self.blocks}.{n}.{tensor}"] = [f"blocks.{n}.{parameter}"]
        return names

    def to_tensor(self, parameters: Mapping[str, Weight], config: ModelConfig) -> Weight:
        """Each projection in its attention is [width, heads, head size], the output's too."""
        [(name, weight)] = parameters.items()
        if name == _BLANK:
            return weight[None]
        if not _is_projection(name):
            return super().to_tensor(parameters, config)
        matrix = weight.T if name.endswith("output.kernel") else weight
        return matrix.reshape(config.width, config.heads, -1)

    def from_tensor(
        self, tensor: Weight, names: Sequence[str], config: ModelConfig
    ) -> list[Weight]:
        [name] = names
        if tensor.ndim != 3 or not (name == _BLANK or _is_projection(name)):
            return super().from_tensor(tensor, names, config)
        matrix = tensor.reshape(len(tensor), -1)
        return [matrix.T if name.endswith("output.kernel") else matrix]


def _is_projection(parameter: str) -> bool:
    return ".attention." in parameter and parameter.endswith(".kernel")
