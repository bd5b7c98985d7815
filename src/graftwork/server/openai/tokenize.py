"""vLLM's routes for the tokenizer, through which a client such as lm-eval needs no copy of it."""

from typing import Self

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field, StrictInt, model_validator

from graftwork.errors import UserError
from graftwork.server.http import json_response
from graftwork.server.openai.bodies import MAX_MESSAGES, ChatPrompt, Json, OpenAIBody
from graftwork.server.openai.prompts import MAX_CHARS_PER_TOKEN, ChatEnding, PromptTokenizer, check_size
from graftwork.server.served_model import ServedModel
from graftwork.server.service import ModelService

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


class TokenizeBody(ChatPrompt):
    model: str | None = None
    prompt: str | None = None
    messages: list[Json] = Field(default_factory=list, max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = None  # by default a text gets the BOS, and a chat only what its template writes
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("Give either prompt or messages")
        chat_fields = {*ChatPrompt.model_fields, "add_generation_prompt", "continue_final_message"}
        if self.prompt is not None and (given := self.model_fields_set & chat_fields):
            raise ValueError(f"{min(given)} applies to a chat, and not to prompt")
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("Set only one of add_generation_prompt and continue_final_message")
        if self.continue_final_message and self.messages[-1].get("role") != "assistant":
            raise ValueError("With continue_final_message, the last message should be the assistant's")
        return self

    @property
    def ending(self) -> ChatEnding:
        if self.continue_final_message:
            return "open_turn"
        return "closed_turn" if self.add_generation_prompt is False else "new_turn"


class DetokenizeBody(OpenAIBody):
    HAS_TOKEN_IDS = True

    model: str | None = None
    tokens: list[StrictInt] = Field(fail_fast=True)


def tokenizer_routes(service: ModelService) -> APIRouter:
    router, prompts = APIRouter(), PromptTokenizer()

    def find(name: str | None) -> ServedModel:
        return service.base if name is None else service.find(name)

    async def encode(model: ServedModel, body: TokenizeBody) -> list[int]:
        # The model's own context is no limit here, since a client may tokenize a long document to cut it up.
        processor, max_length = model.processor, service.limits.max_length
        if body.prompt is None:
            tokens = (await prompts.encode_chat(model, body, max_length, body.ending)).prompt
        else:
            text = check_size(body.prompt, max_length)
            tokens = await prompts.run(lambda: processor.tokenizer.encode(text))
        adds_bos = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        return processor.missing_bos(tokens) + tokens if adds_bos else tokens

    @router.post("/tokenize")
    async def tokenize(http: HttpRequest) -> Response:
        with service.queued_call():
            body = await TokenizeBody.read(http)
            model = find(body.model)
            tokens, token_bytes = await encode(model, body), model.processor.tokenizer.token_bytes
            texts = None
            if body.return_token_strs:
                texts = await prompts.run(lambda: [token_bytes(token).decode(errors="replace") for token in tokens])
        sizes = {"count": len(tokens), "max_model_len": model.max_length}
        return json_response(sizes | {"tokens": tokens, "token_strs": texts})

    @router.post("/detokenize")
    async def detokenize(http: HttpRequest) -> Response:
        with service.queued_call():
            body = await DetokenizeBody.read(http)
            model = find(body.model)
            if len(body.tokens) > (limit := MAX_CHARS_PER_TOKEN * service.limits.max_length):
                raise UserError(f"tokens has {len(body.tokens):,} ids, and this server decodes at most {limit:,}.")
            model.check_token_ids(min(body.tokens, default=0), max(body.tokens, default=0), "tokens")
            return json_response({"prompt": await prompts.run(lambda: model.processor.tokenizer.decode(body.tokens))})

    @router.get("/tokenizer_info")
    async def tokenizer_info(model: str | None = None) -> Response:
        served = find(model)
        hf_tokenizer = served.processor.tokenizer.backend.hf_tokenizer
        info = {name: getattr(hf_tokenizer, name) for name in _NAMED_TOKENS}
        info |= {"tokenizer_class": type(hf_tokenizer).__name__, "model_max_length": served.max_length}
        return json_response(info | {"chat_template": served.processor.chat.templates.get("default")})

    return router
