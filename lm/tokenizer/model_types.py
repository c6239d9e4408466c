"""What a folder's `model_type` means for its tokenizer. Most types leave it as the files say."""

from typing import NamedTuple

from lm.errors import UserError
from lm.tokenizer.base import Metadata
from lm.tokenizer.contents import Surround, algorithm_of, spellings_in
from lm.tokenizer.metadata import spelling_of
from lm.upgrades import Json


class KnownTokens(NamedTuple):
    metadata: Metadata
    end_of_text: int

    def id_of(self, name: str) -> int:
        return self.metadata.named.get(name, self.end_of_text)


class ModelType:
    def building_class(self, named: str) -> str:
        """The class whose steps AutoTokenizer runs, given the one that the folder names."""
        return named

    def added_tokens(self, record: Json, settings: Json) -> list[Json]:
        return list(record["added_tokens"])

    def uses_separator(self, record: Json) -> bool:
        """Whether [SEP] ends its texts. `framing.py` then puts all the tokens around them."""
        return algorithm_of(record["model"]) == "wordpiece"

    def check_surround(self, record: Json, found: Surround, tokens: KnownTokens) -> None:
        """Refuses a file that puts other tokens around a text than lm would."""


class _Mistral(ModelType):
    def building_class(self, named: str) -> str:
        return "" if named.startswith("llamatokenizer") else named


class _Marian(ModelType):
    def check_surround(self, record: Json, found: Surround, tokens: KnownTokens) -> None:
        ends = tokens.metadata.ends
        if found.after != (ends[0] if ends else tokens.end_of_text,):
            raise UserError(
                "tokenizer.json does not put the end token after a source, as a Marian model "
                "needs. Save the tokenizer with a post_processor that does."
            )


class _Bert(ModelType):
    def added_tokens(self, record: Json, settings: Json) -> list[Json]:
        """A [MASK] that follows the whole vocabulary is the model's, as `mask_id` has it."""
        mask = spelling_of(settings.get("mask_token"))
        if mask != spellings_in(record)[-1] or mask in dict(record["model"]["vocab"]):
            return super().added_tokens(record, settings)
        return [token for token in record["added_tokens"] if token["content"] != mask]

    def uses_separator(self, record: Json) -> bool:
        return True

    def check_surround(self, record: Json, found: Surround, tokens: KnownTokens) -> None:
        sep = (tokens.id_of("sep_token"),)
        _check_among([Surround((tokens.id_of("cls_token"),), sep, sep)], found, record, "bert")


class _Xlnet(ModelType):
    def uses_separator(self, record: Json) -> bool:
        return True

    def check_surround(self, record: Json, found: Surround, tokens: KnownTokens) -> None:
        sep = (tokens.id_of("sep_token"),)
        cls = (tokens.id_of("cls_token"),)
        known = [Surround(), Surround((), sep, sep), Surround((), sep, sep + cls)]
        _check_among(known, found, record, "xlnet")


def _check_among(known: list[Surround], found: Surround, record: Json, name: str) -> None:
    if found not in known and algorithm_of(record["model"]) != "wordpiece":
        raise UserError(f"tokenizer.json's post_processor is not that of a {name} model.")


_SPECIAL_TYPES = {"mistral": _Mistral(), "marian": _Marian(), "bert": _Bert(), "xlnet": _Xlnet()}


def model_type_named(name: object) -> ModelType:
    return _SPECIAL_TYPES.get(str(name), ModelType())
