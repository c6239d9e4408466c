"""What BERT and XLNet share, as models in which each token sees both ways."""

import re
from dataclasses import replace

from lm.config.model import ModelConfig
from lm.exchange.hf.families.base import HfFamily
from lm.exchange.hf.keys import ConfigJson, Keys, Settings, pad_id
from lm.tokenizer.base import Tokenizer
from lm.tokenizer.bpe import BpeTokenizer
from lm.tokenizer.imported import ImportedTokenizer


class Bidirectional(HfFamily):
    fixed = {
        "norm": "layer",
        "norm_position": "post",
        "tied_head": True,
        "embedding_norm": False,  # Folding it would untie the head.
    }
    biases = {"bias": True, "head_bias": True}
    carried = frozenset({"labels", "lm_head"})
    other_tasks = re.compile(
        r"(cls|pooler|classifier|qa_outputs|lm_loss|sequence_summary|logits_proj|start_logits"
        r"|end_logits|answer_class)\..+"
    )

    def head_settings(self, theirs: ConfigJson) -> Settings:
        """The model's class says which head it has."""
        class_name = str((theirs.get("architectures") or [self.class_name])[0])
        ours: Settings = {
            "lm_head": class_name.endswith(("MaskedLM", "PreTraining", "LMHeadModel"))
        }
        if class_name.endswith("ForSequenceClassification"):
            ours["labels"] = theirs.label_names()
        return ours

    def config_keys(self, config: ModelConfig, tokenizer: Tokenizer) -> Keys:
        pad = pad_id(config, tokenizer)
        return super().config_keys(config, tokenizer) | {
            "bos_token_id": None,
            "eos_token_id": None,
            # BERT would never train the pad id's embedding, which must then be for nothing else.
            "pad_token_id": None if pad == tokenizer.eos else pad,
        }

    def reads_head(self, config: ModelConfig) -> bool:
        return config.predicts_tokens

    def tokenizer_read_back(self, tokenizer: Tokenizer) -> Tokenizer:
        """Only a causal model's texts start with the prefix."""
        if isinstance(tokenizer, BpeTokenizer | ImportedTokenizer):
            return replace(tokenizer, prefix=())
        return tokenizer
