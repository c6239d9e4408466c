"""Transformers' families of models, a file each. `base.py` says what such a file declares."""

from lm.config.model import ModelConfig
from lm.errors import UserError
from lm.exchange.hf.families import bert, gpt2, gpt_neox, llama, marian, mistral, qwen, xlnet
from lm.exchange.hf.families.base import HfFamily
from lm.exchange.settings import listed
from lm.tokenizer.base import Tokenizer

# A model that several of them can hold is exported as the first.
FAMILIES: list[HfFamily] = [
    gpt2.Gpt2(),
    qwen.Qwen2(),
    qwen.Qwen3(),
    llama.Llama(),
    mistral.Mistral(),
    gpt_neox.GptNeox(),
    marian.Marian(),
    bert.Bert(),
    xlnet.Xlnet(),
]
BY_TYPE = {family.model_type: family for family in FAMILIES}


def nearest_family(config: ModelConfig, tokenizer: Tokenizer | None = None) -> HfFamily:
    """It may still be unable to hold the model. `tokenizer` would go in the same folder."""

    def distance(family: HfFamily) -> tuple[int, int]:
        unmet = family.unmet(config)
        return sum(each.setting in family.fixed for each in unmet), len(unmet)

    return min((family for family in FAMILIES if family.suits(config, tokenizer)), key=distance)


def exportable_as(config: ModelConfig, tokenizer: Tokenizer | None = None) -> HfFamily:
    """The family that holds all of the model's settings. If there is none, it is refused."""
    family = nearest_family(config, tokenizer)
    if unmet := family.unmet(config):
        has_2017_blocks = config.positions == "sinusoidal" and config.norm_position == "post"
        layout = "the transformer-2017" if has_2017_blocks and not config.encoder_layers else "this"
        advice = " To export a model, train without --fastest." if config.value_embeddings else ""
        raise UserError(
            f"No stock architecture has {layout} layout, so it cannot be exported. The nearest, "
            f"{family.class_name}, has: {listed(unmet)}. The run still works in lm.{advice}"
        )
    return family
