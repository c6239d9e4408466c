"""BERT."""

import re

from lm.config.kinds import MASKED
from lm.config.model import ModelConfig
from lm.exchange.hf.families.base import Weight
from lm.exchange.hf.families.bidirectional import Bidirectional
from lm.exchange.hf.keys import Keys
from lm.exchange.settings import Unmet
from lm.tokenizer.base import Tokenizer

_NEVER = -1e4  # a logit whose probability is 0, even in half precision


class Bert(Bidirectional):
    model_type = "bert"
    class_name = "BertForMaskedLM"
    kind = MASKED
    sizes = {
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "hidden": ("intermediate_size", 3072),
        "context": ("max_position_embeddings", 512),
        "vocab_size": ("vocab_size", 30522),
        "token_types": ("type_vocab_size", 2),
        "norm_eps": ("layer_norm_eps", 1e-12),
    }
    fixed = {
        **Bidirectional.fixed,
        "family": "masked",
        "positions": "learned",
        "input_norm": True,
        "head_transform": True,
    }
    activation_key = "hidden_act"
    only = {
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "tie_word_embeddings": (True,),
    }

    prefix = "bert."
    outer = {
        "embeddings.word_embeddings": "tokens",
        "embeddings.position_embeddings": "positions",
        "embeddings.token_type_embeddings": "types",
        "embeddings.LayerNorm": "input_norm",
    }
    blocks = "encoder.layer"
    inner = {
        "attention.self.query": ("attention.query",),
        "attention.self.key": ("attention.key",),
        "attention.self.value": ("attention.value",),
        "attention.output.dense": ("attention.output",),
        "attention.output.LayerNorm": ("attention_norm",),
        "intermediate.dense": ("feed_forward.up",),
        "output.dense": ("feed_forward.down",),
        "output.LayerNorm": ("feed_forward_norm",),
    }
    heads = {
        "cls.predictions.transform.dense.weight": "head_transform.dense.kernel",
        "cls.predictions.transform.dense.bias": "head_transform.dense.bias",
        "cls.predictions.transform.LayerNorm.weight": "head_transform.norm.scale",
        "cls.predictions.transform.LayerNorm.bias": "head_transform.norm.bias",
        "cls.predictions.bias": "head_bias",
        "cls.predictions.decoder.bias": "head_bias",
        "cls.predictions.decoder.weight": "head.embedding",
        "classifier.weight": "classifier.labels.embedding",
        "classifier.bias": "classifier.bias",
    }
    outer_buffers = ("embeddings.position_ids", "embeddings.token_type_ids")
    pooler = {
        "pooler.dense.weight": "classifier.pooler.kernel",
        "pooler.dense.bias": "classifier.pooler.bias",
    }
    other_tasks_in_body = ("pooler.",)

    def unmet(self, config: ModelConfig) -> list[Unmet]:
        unmet = super().unmet(config)
        if not config.token_types:
            unmet.append(Unmet("token_types", 0, 2))
        return unmet

    def exported_rows(self, config: ModelConfig, tokenizer: Tokenizer) -> int:
        """If the tokenizer has no [MASK], the row after its last id is that."""
        rows = super().exported_rows(config, tokenizer)
        has_own_mask = tokenizer.mask_id == rows and rows < (config.vocab_size or 0)
        return rows + 1 if has_own_mask else rows

    def config_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        return super().config_keys(config, tokenizer) | {
            "hidden_dropout_prob": config.dropout,
            "attention_probs_dropout_prob": config.attention_dropout_rate,
        }

    def bare_name(self, tensor: str) -> str:
        """The first BERTs came from TensorFlow, with its names for a norm's gain and bias."""
        name = re.sub(r"\.gamma$", ".weight", super().bare_name(tensor))
        return re.sub(r"\.beta$", ".bias", name)

    def usual_spare_parts(self, config: ModelConfig) -> set[str]:
        """Most BERTs have a pooler, and beside their head, one for the next sentence."""
        return {"pooler", "cls"} if config.predicts_tokens else {"pooler"}

    def adjusted(self, parameters: dict[str, Weight], tokenizer: Tokenizer) -> dict[str, Weight]:
        """Ours never predict a [MASK] that follows the tokenizer's ids, so an export must not."""
        if "head_bias" not in parameters:
            return parameters
        bias = parameters["head_bias"].copy()
        bias[tokenizer.vocab_size :] = _NEVER
        return parameters | {"head_bias": bias}
