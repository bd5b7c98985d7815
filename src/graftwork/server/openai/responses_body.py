"""A request to the Responses API, and the chat request that means the same."""

from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from graftwork.data.messages import describe
from graftwork.errors import UserError
from graftwork.server.openai.bodies import (
    MAX_MESSAGES,
    AnyToolChoice,
    ChatBody,
    FunctionTool,
    GenerationBody,
    Json,
    JsonSchemaFormat,
    OpenAIBody,
    ResponseFormat,
    TemplateVariables,
)
from graftwork.server.openai.tool_choice import ToolChoice

_STATELESS = "This server stores no responses. Send the whole conversation in input, with each earlier output's items"
_ROLES = ("system", "developer", "user", "assistant")

# Only the first changes a response. Reasoning is sent in the clear, and the rest belong to items that never occur.
Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "message.input_image.image_url",
    "web_search_call.action.sources",
    "web_search_call.results",
]


class TextFormat(JsonSchemaFormat):
    type: Literal["text", "json_object", "json_schema"] = "text"

    def as_chat(self) -> ResponseFormat:
        if self.type != "json_schema" and "definition" in self.model_fields_set:
            raise UserError("text.format has a schema, so its type should be json_schema.")
        return ResponseFormat.model_construct(type=self.type, json_schema=self if self.type == "json_schema" else None)


class TextOptions(OpenAIBody):
    NEUTRAL: ClassVar[Json] = {"verbosity": "medium"}

    format: TextFormat = TextFormat()


class ReasoningOptions(OpenAIBody):
    NEUTRAL: ClassVar[Json] = {"context": "auto", "mode": "standard"}

    effort: str | None = None
    # The reasoning is returned in full, which answers a request for a summary too.
    summary: Literal["auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None


class ResponsesBody(GenerationBody):
    NEUTRAL: ClassVar[Json] = {"store": False, "background": False, "truncation": "disabled", "context_management": []}

    input: list[Json] = Field(default_factory=list, max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    tools: list[FunctionTool] = Field(default_factory=list, fail_fast=True)
    tool_choice: AnyToolChoice = ToolChoice()
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    chat_template_kwargs: TemplateVariables = Field(default_factory=dict)
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    include: list[Includable] = Field(default_factory=list, fail_fast=True)
    max_tool_calls: int | None = None  # it counts only the calls of hosted tools
    storage_routing: Json | None = None  # a label

    @model_validator(mode="before")
    @classmethod
    def _refuse_stored_state(cls, given: Any) -> Any:
        for name in ("previous_response_id", "conversation", "prompt", "store", "background"):
            if isinstance(given, dict) and given.get(name):
                raise ValueError(f"{name} is not supported. {_STATELESS}")
        return given

    @field_validator("input", mode="before")
    @classmethod
    def _text_is_a_message(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @property
    def with_logprobs(self) -> bool:
        return "message.output_text.logprobs" in self.include or bool(self.top_logprobs)

    def as_chat(self) -> ChatBody:
        shared = (*GenerationBody.model_fields, "tool_choice", "parallel_tool_calls", "chat_template_kwargs")
        return ChatBody.model_construct(
            _fields_set=self.model_fields_set & {*shared},
            messages=_as_messages(self.instructions, self.input),
            tools=[_as_chat_tool(index, tool) for index, tool in enumerate(self.tools)],
            response_format=self.text.format.as_chat(),
            reasoning_effort=self.reasoning.effort,
            max_completion_tokens=self.max_output_tokens,
            logprobs=self.with_logprobs,
            top_logprobs=self.top_logprobs,
            **{name: getattr(self, name) for name in shared},
        )

    def echo(self) -> Json:
        """The fields of the request that a response repeats."""
        same = {"model", "instructions", "temperature", "top_p", "top_logprobs", "max_output_tokens", "max_tool_calls"}
        same |= {"parallel_tool_calls", "reasoning", "user", "safety_identifier", "prompt_cache_key"}
        text_format = self.text.format
        unused = set() if text_format.type == "json_schema" else set(JsonSchemaFormat.model_fields)
        return self.model_dump(include=same) | {
            "metadata": self.metadata or {},
            "text": {"format": text_format.model_dump(by_alias=True, exclude=unused)},
            "tools": [{"parameters": None, "strict": None} | tool | {"type": "function"} for tool in self.tools],
            "tool_choice": _describe_choice(self.tool_choice),
        }


def _describe_choice(choice: ToolChoice) -> str | Json:
    if choice.names is None:
        return choice.mode
    tools = [{"type": "function", "name": name} for name in choice.names]
    return tools[0] if choice.is_named else {"type": "allowed_tools", "mode": choice.mode, "tools": tools}


def _as_chat_tool(index: int, tool: Json) -> Json:
    if not isinstance(tool.get("name"), str):
        raise UserError(f"tools[{index}] needs a name. The Responses API has it beside the type, and not in function.")
    if tool.get("defer_loading"):
        raise UserError(f"tools[{index}] has defer_loading, and this server has no tool search. Leave it out.")
    keys = ("name", "description", "parameters", "output_schema", "strict")
    return {"type": "function", "function": {key: tool[key] for key in keys if tool.get(key) is not None}}


def _as_messages(instructions: str | None, items: list[Json]) -> list[Json]:
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        message = _as_message(item, f"input[{index}]")
        if message and not (messages and _join(messages, message)):
            messages.append(message)
    if not messages:
        raise UserError("input holds no message.")
    return messages


def _join(messages: list[Json], message: Json) -> bool:
    """Adds `message` to the last of `messages` if a chat has the two as one, and tells whether it did."""
    last: Json = messages[-1]
    if len(messages) == 1 and {last["role"], message["role"]} <= {"system", "developer"}:
        last["content"] += f"\n\n{message['content']}"  # many templates take only one system message
        return True
    # The items of one turn are its reasoning, its text and each of its calls.
    if not last["role"] == message["role"] == "assistant":
        return False
    if last["content"] and not (last["tool_calls"] or message["tool_calls"]):
        return False
    for key in ("reasoning_content", "content", "tool_calls"):
        last[key] += message[key]
    return True


def _as_message(item: Json, name: str) -> Json | None:
    """Other keys of an item, such as its id and status, say nothing to the model."""
    turn = {"role": "assistant", "reasoning_content": "", "content": "", "tool_calls": []}
    match item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference"):
        case "message":
            if (role := item.get("role")) not in _ROLES:
                raise UserError(f"{name} has the role {describe(role)}. Use one of {', '.join(_ROLES)}.")
            message = {"role": role, "content": _text(item.get("content"), f"{name}.content")}
            return turn | message if role == "assistant" else message
        case "reasoning":
            thought = _text(item.get("content") or item.get("summary") or "", f"{name}.content", "\n\n")
            return turn | {"reasoning_content": thought} if thought else None
        case "function_call":
            function = {"name": _string(item, "name", name), "arguments": _string(item, "arguments", name)}
            call = {"id": _string(item, "call_id", name), "type": "function", "function": function}
            return turn | {"tool_calls": [call]}
        case "function_call_output":
            content = _text(item.get("output"), f"{name}.output")
            return {"role": "tool", "tool_call_id": _string(item, "call_id", name), "content": content}
        case "item_reference":
            raise UserError(f"{name} refers to a stored item. {_STATELESS}.")
        case kind:
            kinds = "message, reasoning, function_call and function_call_output"
            raise UserError(f"{name} has the type {describe(kind)}, and this server reads only {kinds}.")


def _string(item: Json, key: str, name: str) -> str:
    if not isinstance(value := item.get(key), str):
        raise UserError(f"{name}.{key} should be text, but is {describe(value)}.")
    return value


def _text(content: Any, name: str, separator: str = "") -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise UserError(f"{name} should be text or a list of parts, but is {describe(content)}.")
    texts = []
    for part in content:
        match part:
            case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case _:
                raise UserError(f"{name} has the part {describe(part)}, and this server reads only text.")
    return separator.join(texts)
