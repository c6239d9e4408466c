"""What an imported model's generation_config.json asks of sampling."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.tokenizer.metadata import read_table

FILE_NAME = "generation_config.json"
_DRAWING = ("temperature", "top_k", "top_p", "min_p")
_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
APPLIED = {*_DRAWING, *_IDS, "do_sample", "repetition_penalty", "stop_strings"}
HARMLESS = {
    # How much to make and how widely to search are the caller's to say.
    *("max_length", "max_new_tokens", "max_time", "num_return_sequences", "forced_eos_token_id"),
    *("num_beams", "length_penalty", "early_stopping", "renormalize_logits"),
    # These change the speed, or what is returned, and no token.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "remove_invalid_values", "attn_implementation"),
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "transformers_version", "_from_model_config", "_commit_hash"),
}
# Those that change the tokens and that lm lacks, each with the number at which it does nothing.
LACKING: dict[str, int | None] = {
    **dict.fromkeys(("forced_bos_token_id", "force_words_ids", "constraints", "token_healing")),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers")),
    **dict.fromkeys(("top_h", "assistant_ensemble_weight")),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "diversity_penalty"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("typical_p", "guidance_scale", "num_beam_groups"), 1),
    "encoder_repetition_penalty": 1,
}


@dataclass(frozen=True)
class GenerationDefaults:
    keys: Mapping[str, Any] = field(default_factory=dict)
    path: Path = Path(FILE_NAME)

    def defaults(self) -> dict[str, Any]:
        """As our options. What lm lacks is refused here, so only if the model is to sample."""
        for key, value in self.keys.items():
            if key not in APPLIED and key not in HARMLESS and not self._is_off(key, value):
                raise UserError(
                    f"{self.path} sets {key:.60} to {json.dumps(value):.200}, which lm does not "
                    "implement. To sample without it, remove the key from a copy of the model's "
                    "folder. Scoring, tuning and export to a folder work as it is."
                )
        numbers = ["repetition_penalty"]
        if self.keys.get("do_sample"):
            numbers += _DRAWING
        options = {key: self.keys[key] for key in numbers if self.keys.get(key) is not None}
        for key, value in options.items():
            if type(value) not in ((int,) if key == "top_k" else (int, float)):
                raise UserError(f"In {self.path}, {key} is {value!r:.60}, which is no such number.")
        if options.get("top_k") == -1:  # which is how some say that there is no limit
            del options["top_k"]
        stop = self.keys.get("stop_strings") or []
        options["stop"] = [str(text) for text in (stop if isinstance(stop, list) else [stop])]
        return options

    def start_id(self, vocab_size: int) -> int | None:
        """A decoder's first input, which here overrules that of config.json."""
        start = self.keys.get("decoder_start_token_id")
        if start is not None and not (type(start) is int and 0 <= start < vocab_size):
            raise UserError(f"In {self.path}, decoder_start_token_id is {start!r:.60}: no id.")
        return start

    def passed_on(self) -> dict[str, Any]:
        """Those that an export keeps. It writes its own ids."""
        own = (*_IDS, "transformers_version", "_from_model_config", "_commit_hash")
        return {key: value for key, value in self.keys.items() if key not in own}

    def for_a_run(self) -> dict[str, Any]:
        """Those that a run from this model keeps, as its adapter does in PEFT."""
        return {key: value for key, value in self.passed_on().items() if key in APPLIED}

    def _is_off(self, key: str, value: object) -> bool:
        if key == "bad_words_ids" and value == [[self.keys.get("pad_token_id")]]:
            return True  # Marian's converter bars the pad id, which no text has taught it to give.
        return value is None or value is False or value in ([], {}, LACKING.get(key))


def read_generation(folder: Path) -> GenerationDefaults:
    """As in Transformers, config.json serves where the model has no such file."""
    if (path := folder / FILE_NAME).exists():
        return GenerationDefaults(read_table(path), path)
    path = folder / "config.json"
    known = {*APPLIED, *HARMLESS, *LACKING}
    return GenerationDefaults({k: v for k, v in read_table(path).items() if k in known}, path)
