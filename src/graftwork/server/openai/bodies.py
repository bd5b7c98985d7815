"""The request bodies of chat and text completions, and the fields that the other routes share with them."""

import asyncio
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from fastapi import Request as HttpRequest
from pydantic import AfterValidator, Field, PlainValidator, StrictInt, model_validator

from graftwork.data.json_schema import check_schema
from graftwork.errors import UserError
from graftwork.server.http import StrictBody
from graftwork.server.openai.tool_choice import ToolChoice

Json = dict[str, Any]

MAX_MESSAGES = 10_000
_MAX_VALUES = 100_000  # parsing holds the GIL, for a time that goes by a body's values more than by its bytes

TemplateVariables = dict[str, bool | int | float | str]


class OpenAIBody(StrictBody):
    """A body, or an object inside one. A field that is null counts as absent."""

    # Unsupported fields that clients send by habit. Each is accepted only at the value that has no effect.
    NEUTRAL: ClassVar[Json] = {}
    HAS_TOKEN_IDS: ClassVar[bool] = False  # they do not count against the limit on values

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None and value != cls.NEUTRAL.get(key)}

    @classmethod
    async def read(cls, http: HttpRequest) -> Self:
        """Parses a request's body, unless that would hold up the other clients."""
        content = await http.body()
        if len(content) > _MAX_VALUES:
            count = await asyncio.to_thread(_count_values, content, cls.HAS_TOKEN_IDS)
            if count > _MAX_VALUES:
                limit = f"this server reads at most {_MAX_VALUES:,}. Send a smaller schema or prompt"
                raise UserError(f"The body is too large: it has about {count:,} JSON values, and {limit}.")
        try:
            return cls.parse(content)
        except UserError as error:
            if "Invalid JSON: recursion limit" in str(error):
                raise UserError("The body is nested over 200 levels deep. Send a flatter schema.") from None
            raise


def _count_values(content: bytes, skip_token_ids: bool) -> int:
    """Estimates the values of a JSON text without parsing it. NumPy releases the GIL meanwhile."""
    if b"\\" in content:  # escapes are blanked, so that every quote that is left opens or closes a string
        content = content.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
    text = np.frombuffer(content, np.uint8)
    text = text[~np.logical_xor.accumulate(text == ord('"'))]  # of a string, only the closing quote stays
    is_object, is_comma = text == ord("{"), text == ord(",")
    if skip_token_ids:  # a comma of the body's own lists counts only after a string
        steps = is_object.view(np.int8) - (text == ord("}"))
        depth = np.cumsum(steps, dtype=np.int8)  # it wraps to 1 only in JSON that is too deep to parse
        is_comma &= (depth != 1) | (np.roll(text, 1) == ord('"'))
    return int(np.count_nonzero(is_object | is_comma | (text == ord("["))))


def _check_function_tool(tool: Json) -> Json:
    if (kind := tool.get("type") or "function") != "function":
        raise ValueError(f"This server has no tools of type {kind!r:.50}. Offer a function, and run it in the client")
    return tool


FunctionTool = Annotated[Json, AfterValidator(_check_function_tool)]
AnyToolChoice = Annotated[ToolChoice, PlainValidator(ToolChoice.parse)]


class JsonSchemaFormat(OpenAIBody):
    """The schema is always enforced, whatever `strict` says. `name` and `description` only label it."""

    definition: Json = Field(default_factory=lambda: {"type": "object"}, alias="schema")
    name: str = "response"
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(OpenAIBody):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchemaFormat | None = None

    @model_validator(mode="after")
    def _check_schema_is_given(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("The type json_schema takes the field json_schema, and no other type does")
        return self

    def checked_schema(self) -> Json | None:
        """The schema that a reply must fit, if there is one."""
        if self.json_schema:
            check_schema(self.json_schema.definition, "The reply's schema")
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(OpenAIBody):
    NEUTRAL: ClassVar[Json] = {"include_obfuscation": False, "continuous_usage_stats": False}

    include_usage: bool = False


class PromptCacheOptions(OpenAIBody):
    NEUTRAL: ClassVar[Json] = {"prewarm": False}

    mode: str | None = None
    ttl: str | None = None


class SamplingOptions(OpenAIBody):
    """The fields that are keywords of `ServedModel.make_request`."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = Field(default_factory=dict)
    seed: int | None = None
    stop: str | list[str] = Field(default_factory=list)
    ignore_eos: bool = False

    def sampling_options(self) -> Json:
        return {name: getattr(self, name) for name in SamplingOptions.model_fields}


class GenerationBody(SamplingOptions):
    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    # These label a request, or tell a hosted service how to bill it and speed it up. None of them can change a reply.
    user: str | None = None
    metadata: dict[str, str] | None = None
    request_id: str | None = None
    safety_identifier: str | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    prompt_cache_options: PromptCacheOptions | None = None


class ChoicesBody(GenerationBody):
    NEUTRAL: ClassVar[Json] = {
        "best_of": 1,
        "suffix": "",
        "store": False,
        "modalities": ["text"],
        "verbosity": "medium",
    }

    max_tokens: int | None = None
    n: int = 1
    response_format: ResponseFormat = ResponseFormat()
    return_token_ids: bool = False


class ChatPrompt(OpenAIBody):
    """The fields that decide the tokens of a chat's prompt."""

    messages: list[Json] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[FunctionTool] = Field(default_factory=list, fail_fast=True)
    tool_choice: AnyToolChoice = ToolChoice()
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)


class ChatBody(ChoicesBody, ChatPrompt):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    parallel_tool_calls: bool = True
    prediction: Json | None = None  # a guess at the reply, which only speeds up a hosted service

    @property
    def allows_parallel_calls(self) -> bool:
        return self.parallel_tool_calls and not self.tool_choice.is_named


class CompletionBody(ChoicesBody):
    HAS_TOKEN_IDS = True

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = None
    echo: bool = False

    @property
    def is_prompt_only(self) -> bool:
        return self.echo and self.max_tokens == 0
