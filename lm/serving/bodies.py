"""The bodies of requests. A field that could change the answer is honoured or refused."""

from itertools import islice
from typing import Annotated, Any, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from lm.errors import explain
from lm.inference.options import GenerationOptions
from lm.inference.requests import MAX_ALTERNATIVES
from lm.serving import limits
from lm.serving.errors import ApiError

# OpenAI's fields that are for its accounts and caches.
_HARMLESS = {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
_HARMLESS |= {"parallel_tool_calls"}
# Those that lm lacks, each with the values at which it does nothing.
_LACKING: dict[str, list[object]] = {
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "suffix": [""],
    "tools": [[]],
    "functions": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "reasoning_effort": ["none"],
}

Probability = Annotated[float, Field(ge=0, le=1)]
TokenCount = Annotated[int, Field(ge=1, le=limits.MAX_TOKENS)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]
StopString = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
TextOrIds = str | tuple[int, ...]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _fields_to_check(cls, given: object) -> object:
        """Clients send null for a field that is not set. One unknown field is enough to refuse."""
        if not isinstance(given, dict):
            return given
        fields = ((name, value) for name, value in given.items() if value is not None)
        return dict(islice(fields, len(cls.model_fields) + 1))


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(Body):
    definition: dict[str, Any] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True  # It is always enforced.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError(
                "response_format needs a json_schema if, and only if, that is its type"
            )
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class ModelBody(Body):
    model: str = ""


class GenerationBody(ModelBody):
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Probability | None = None
    seed: Annotated[int, Field(ge=0)] | None = None
    stop: Annotated[list[StopString], Field(max_length=limits.STOP_STRINGS)] = []
    n: Annotated[int, Field(ge=1, le=limits.CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    # These are lm's own.
    top_k: Annotated[int, Field(ge=0)] | None = None
    min_p: Probability | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @property
    def choice_count(self) -> int:
        return self.n

    def check_total(self, max_tokens: int | None) -> None:
        """The whole answer is held in memory until it is sent."""
        if (total := self.choice_count * (max_tokens or 0)) > limits.REQUEST_TOKENS:
            raise ApiError(
                f"The choices, times max_tokens, make {total:,} tokens, and a request may ask for "
                f"{limits.REQUEST_TOKENS:,}.",
                "max_tokens",
            )

    def options(self) -> GenerationOptions:
        return {
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "min_p": self.min_p,
            "repetition_penalty": self.repetition_penalty,
            "seed": self.seed,
            "stop": self.stop,
            "json_schema": self.response_format.definition,
        }


class CompletionBody(GenerationBody):
    prompts: list[TextOrIds] = Field(alias="prompt")
    max_tokens: Annotated[int, Field(ge=0, le=limits.MAX_TOKENS)] | None = None
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = None
    raw: bool = False  # lm's own: a text is continued as it is, without a tuned run's template

    @field_validator("prompts", mode="plain")
    @classmethod
    def _each_prompt(cls, given: object) -> list[TextOrIds]:
        listed: Any = given if isinstance(given, list) and not _is_ids(given) else [given]
        if not listed or not all(isinstance(each, str) or _is_ids(each) for each in listed):
            raise ValueError("prompt must be a text, a list of token ids, or a list of either")
        return [each if isinstance(each, str) else tuple(each) for each in listed]

    @model_validator(mode="after")
    def _can_be_honoured(self) -> "CompletionBody":
        if self.best_of not in (None, self.n):
            raise ApiError("lm does not implement best_of, unless it equals n.", "best_of")
        if self.max_tokens == 0 and not self.echo:
            raise ApiError("max_tokens may be 0 only with echo.", "max_tokens")
        if self.choice_count > limits.CHOICES:
            raise ApiError(
                f"The prompts, times n, make {self.choice_count:,} choices, and a request may "
                f"have {limits.CHOICES}.",
                "prompt",
            )
        self.check_total(self.max_tokens)
        return self

    @property
    def choice_count(self) -> int:
        return len(self.prompts) * self.n


class MessageBody(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    reasoning_content: str | None = None
    # A client may send a reply back as it came, with these empty.
    tool_calls: Annotated[list[object], Field(max_length=0, exclude=True)] = []
    annotations: Annotated[list[object], Field(exclude=True)] = []

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, given: object) -> object:
        if not isinstance(given, list):
            return given
        if not all(map(_is_text_part, given)):
            raise ValueError("each part of a message's content must have the type text")
        return "\n".join(part["text"] for part in given)


class ChatBody(GenerationBody):
    messages: Annotated[list[MessageBody], Field(min_length=1, max_length=limits.MESSAGES)]
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None  # OpenAI's newer name for it
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    @model_validator(mode="after")
    def _can_be_honoured(self) -> "ChatBody":
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise ApiError("Give max_tokens or max_completion_tokens, not both.", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        self.check_total(self.max_tokens or self.max_completion_tokens)
        return self


class TokenizeBody(ModelBody):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(ModelBody):
    tokens: Annotated[list[int], Field(fail_fast=True)]


B = TypeVar("B", bound=Body)


def parse(kind: type[B], data: bytes) -> B:
    try:
        given = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.")
    try:
        return kind.model_validate(_without_idle_fields(given))
    except ValidationError as error:
        problems = error.errors(include_url=False)
        unknown = [each for each in problems if each["type"] == "extra_forbidden"]
        param = ".".join(map(str, (unknown or problems)[0]["loc"]))[:100] or None
        missing = [each["loc"] for each in problems if each["type"] == "missing"]
        if unknown and missing:  # It is then more likely misplaced than unwanted.
            needed = ".".join(map(str, missing[0]))
            raise ApiError(
                f"There is no field {param} here. Did you mean {needed}?", param
            ) from None
        if unknown:
            raise _not_implemented(param) from None
        raise ApiError(f"In the body, {explain(error)}.", param) from None


def _without_idle_fields(given: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in given.items()
        if name not in _HARMLESS and value not in _LACKING.get(name, ())
    }


def _not_implemented(param: str | None) -> ApiError:
    message = f"lm does not implement {param} here, and will not answer as if it did. Leave it out."
    return ApiError(message, param, code="unsupported_parameter")


def _is_ids(given: object) -> bool:
    return isinstance(given, list) and bool(given) and all(type(each) is int for each in given)


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
