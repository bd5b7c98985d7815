"""Tinker's wire formats. Data, log-probabilities and samples are protocol buffers, and the rest is JSON."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from pydantic import Field, StrictInt
from tinker.proto import tinker_public_pb2 as pb

from graftwork.config.fields import Amount, Count, Fraction, PositiveAmount, PositiveCount
from graftwork.engine import Example, ExampleResult, Loss, MixedExample, Replay, SampledToken, TokenOutput
from graftwork.errors import UserError
from graftwork.server.http import LenientBody, StrictBody
from graftwork.server.service import ModelService
from graftwork.server.tinker.route_cache import RouteCache

_TYPES = {pb.DTYPE_FLOAT32: "<f4", pb.DTYPE_INT64: "<i8", pb.DTYPE_INT32: "<i4"}
_TARGETS = "target_tokens"
_LOSS_FNS = "cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo"
_ENGINE_GSPO = "gspo_token"  # the engine's name for Tinker's gspo. Its other losses have the same name in both
_ABSENT = 0, -99999.0  # the SDK's mark for an empty cell in a table of top logprobs

Ttl = Annotated[int, Field(gt=0, le=10 * 366 * 86_400)] | None


class TinkerBody(StrictBody):
    type: str | None = None


class TinkerOptimizerConfig(StrictBody):
    type: Literal["adamw"] = "adamw"


class NewModelBody(TinkerBody):
    session_id: str
    model_seq_id: Count
    base_model: str | None = None
    user_metadata: dict[str, Any] | None = None
    optimizer_config: TinkerOptimizerConfig | None = None


class TinkerLoraConfig(StrictBody):
    rank: int
    seed: int | None = None
    train_attn: bool | None = None
    train_mlp: bool | None = None
    train_unembed: bool | None = None


class CreateModelBody(NewModelBody):
    lora_config: TinkerLoraConfig


class LoadWeightsBody(NewModelBody):
    path: str = Field(min_length=1, max_length=4096)
    optimizer: bool = False


class ModelIdBody(LenientBody):
    model_id: str


class SeqIdBody(ModelIdBody):
    """Parsed before the rest of a body, so that a refused call still uses up its `seq_id`."""

    seq_id: PositiveCount


class OrderedCallBody(TinkerBody):
    model_id: str
    seq_id: int


class AdamParams(StrictBody):
    learning_rate: Amount = 1e-4
    beta1: Fraction = 0.9
    beta2: Fraction = 0.95
    eps: Annotated[PositiveAmount, Field(ge=1e-30)] = 1e-12  # any smaller underflows in fp32
    weight_decay: Amount = 0.0
    grad_clip_norm: Amount = 0.0

    def engine_options(self) -> dict[str, Any]:
        """Keywords for `Engine.optim_step`."""
        shared = self.model_dump(include={"eps", "weight_decay"})
        return shared | {"lr": self.learning_rate, "betas": (self.beta1, self.beta2), "clip": self.grad_clip_norm}


class OptimStepBody(OrderedCallBody):
    adam_params: AdamParams


class SaveBody(OrderedCallBody):
    path: str | None = None
    ttl_seconds: Ttl = None
    user_metadata: dict[str, str] | None = None


class SaveStateBody(SaveBody):
    overwrite: bool = False


class SaveSamplerBody(SaveBody):
    sampling_session_seq_id: Count | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"


class CreateSamplerBody(TinkerBody):
    session_id: str
    sampling_session_seq_id: Count
    base_model: str | None = None
    model_path: str | None = None


class EncodedTextChunk(StrictBody):
    type: Literal["encoded_text"] = "encoded_text"
    tokens: list[StrictInt]


class ModelInput(StrictBody):
    chunks: list[EncodedTextChunk]


class TinkerSamplingParams(StrictBody):
    max_tokens: int | None = None
    seed: int | None = None
    stop: str | list[str] | list[StrictInt] | None = None
    temperature: float = 1.0
    top_k: int = -1
    top_p: float = 1.0


class SampleBody(TinkerBody):
    sampling_session_id: str
    seq_id: Count
    prompt: ModelInput
    sampling_params: TinkerSamplingParams
    num_samples: int = 1
    prompt_logprobs: bool | None = None
    prompt_logprobs_last_n: PositiveCount | None = None
    topk_prompt_logprobs: Count = 0
    topk_sample_logprobs: Count = 0
    prompt_alt_tokens_k: Literal[0] = 0
    record_stability_info: Literal[False] | None = None


class SessionIdBody(LenientBody):
    session_id: str


class RequestIdBody(LenientBody):
    request_id: str


class SetTtlBody(StrictBody):
    ttl_seconds: Ttl = None


class CheckpointPathBody(StrictBody):
    tinker_path: str


def parse_forward_backward(content: bytes) -> pb.ForwardBackwardRequest:
    try:
        return pb.ForwardBackwardRequest.FromString(content)
    except DecodeError:
        raise UserError("The body is not a ForwardBackwardRequest. Use the Tinker SDK, 0.43 or later.") from None


def read_data(
    request: pb.ForwardBackwardRequest, adapter: str, service: ModelService, cache: RouteCache
) -> list[MixedExample]:
    loss, data = _read_loss(request), []
    if not request.data or request.head_losses:
        raise UserError("Extra heads are not supported." if request.data else "The call has no data.")
    room = service.limits.max_body_mib * 2**20 // 4  # dense values that the call's sparse tensors may expand to
    for index, message in enumerate(request.data):
        try:
            data.append(MixedExample(_read_datum(message, loss, service, cache), loss, adapter))
        except UserError as error:
            reason = str(error).replace(_ENGINE_GSPO, "gspo")
            raise UserError(f"Datum {index} of this request's {len(request.data):,}: {reason}") from None
        room -= data[-1].example.weights.size
        if room < 0:
            raise UserError("The call's sparse targets are larger than serve.max_body_mib once they are dense.")
    return data


def _read_loss(request: pb.ForwardBackwardRequest) -> Loss:
    if request.loss_fn not in _LOSS_FNS:
        raise UserError(f"loss_fn {request.loss_fn!r:.80} is not one of {', '.join(_LOSS_FNS)}.")
    options: dict[str, Any] = dict(request.loss_fn_config)
    for key, value in request.loss_fn_config_v2.items():
        options[key] = value.text if value.HasField("text") else value.number
    try:
        return Loss(_ENGINE_GSPO if request.loss_fn == "gspo" else request.loss_fn, **options)
    except UserError as error:
        raise UserError(str(error).replace(_ENGINE_GSPO, "gspo")) from None


def _read_datum(message: pb.Datum, loss: Loss, service: ModelService, cache: RouteCache) -> Example:
    if message.head_loss_fn_inputs or not all(chunk.HasField("encoded_text") for chunk in message.model_input):
        raise UserError("Only text is supported: no images, audio or extra heads.")
    tokens = _from_bytes(b"".join(chunk.encoded_text.tokens for chunk in message.model_input), "<i4").astype(np.int64)
    if not len(tokens):
        raise UserError("model_input is empty.")
    service.check_length(len(tokens), "model_input")
    if _TARGETS not in message.loss_fn_inputs:
        raise UserError(f"loss_fn_inputs has no {_TARGETS}.")
    if loss.name == "cross_entropy" and "weights" not in message.loss_fn_inputs:
        raise UserError("cross_entropy needs weights among loss_fn_inputs.")
    loss.check_inputs([key for key in message.loss_fn_inputs if key not in (_TARGETS, "weights")])
    inputs = {key: _read_tensor(key, value, service.limits.max_length) for key, value in message.loss_fn_inputs.items()}
    targets = inputs.pop(_TARGETS)
    if targets.dtype.kind != "i" or len(targets) != len(tokens):
        raise UserError(f"{_TARGETS} should hold integers, one or one row for each of the {len(tokens)} tokens.")
    for what, ids in (("model_input", tokens), (_TARGETS, targets)):
        service.check_token_ids(int(ids.min()), int(ids.max()), what)
    for key, values in inputs.items():
        if values.shape != targets.shape:
            raise UserError(f"{key} has shape {list(values.shape)}, and {_TARGETS} {list(targets.shape)}.")
        if not np.isfinite(values).all():
            raise UserError(f"{key} has a value that is not finite.")
    routes = None
    if "logprobs" in inputs and targets.size == len(tokens):
        routes = cache.find(tokens, inputs["logprobs"].astype(np.float32).ravel())
    weights = inputs.pop("weights", None)
    return Example(tokens, weights, Replay(routes=routes), targets=targets, loss_inputs=inputs)


def _from_bytes(content: bytes, dtype: str) -> NDArray[Any]:
    if len(content) % np.dtype(dtype).itemsize:
        raise UserError("A tensor's bytes are not a whole number of values.")
    return np.frombuffer(content, dtype)


def _read_tensor(key: str, tensor: pb.Tensor, max_size: int) -> NDArray[Any]:
    """A dense or CSR tensor of shape [tokens] or [tokens, targets], as a dense array."""
    if tensor.dtype not in _TYPES:
        raise UserError(f"{key} should be float32 or int64.")
    is_sparse = tensor.HasField("sparse_csr")
    values = _from_bytes(tensor.sparse_csr.values if is_sparse else tensor.dense, _TYPES[tensor.dtype])
    shape = tuple(tensor.shape) or values.shape
    if len(shape) > 2 or min(shape) < 1 or math.prod(shape) > max_size:
        raise UserError(f"{key} should have one or two axes, and 1 to {max_size:,} values (serve.max_length).")
    if not is_sparse and len(values) == math.prod(shape):
        return values.reshape(shape)
    ends = _from_bytes(tensor.sparse_csr.crow_indices, "<i8")
    columns = _from_bytes(tensor.sparse_csr.col_indices, "<i8")
    fits = len(shape) == 2 and len(ends) == shape[0] + 1 and ends[0] == 0 and ends[-1] == len(values) == len(columns)
    if not fits or (ends[1:] < ends[:-1]).any() or ((columns < 0) | (columns >= shape[1])).any():
        raise UserError(f"The values of {key} do not fit its shape {list(shape)}.")
    dense = np.zeros(shape, values.dtype)
    dense[np.arange(shape[0]).repeat(np.diff(ends)), columns] = values
    return dense


def write_logprobs(data: Sequence[MixedExample], results: Sequence[ExampleResult]) -> bytes:
    """Each datum gets a record of its own, since the number of targets per token may differ."""
    output = pb.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", metrics={"loss:sum": math.fsum(result.loss for result in results)}
    )
    for datum, result in zip(data, results, strict=True):
        logprobs = result.logprobs.numpy().reshape(datum.example.weights.shape)
        tensor = pb.BatchedTensor(
            data=_to_bytes(logprobs, "<f4"),
            offsets=_to_bytes([0, logprobs.nbytes], "<i8"),
            dtype=pb.DTYPE_FLOAT32,
            trailing_shape=logprobs.shape[1:],
        )
        output.loss_fn_outputs.add(num_datums=1, fields={"logprobs": tensor})
    return output.SerializeToString()


def write_samples(samples: Sequence[Sequence[TokenOutput]], prompt_length: int, body: SampleBody) -> bytes:
    response, top_k = pb.SampleResponse(), body.topk_sample_logprobs
    for outputs in samples:
        tokens = [output.token for output in outputs]
        response.sequences.add(
            stop_reason=pb.STOP_REASON_STOP if outputs[-1].finish == "stop" else pb.STOP_REASON_LENGTH,
            tokens=_to_bytes([token.token for token in tokens], "<i4"),
            logprobs=_to_bytes([token.logprob for token in tokens], "<f4"),
            topk_sampled_logprobs=_top_logprobs(tokens, len(tokens), top_k) if top_k else None,
        )
    scored = samples[0][0].prompt_logprobs
    if body.prompt_logprobs or body.topk_prompt_logprobs:
        logprobs = [math.nan] * (prompt_length - len(scored)) + [token.logprob for token in scored]
        response.prompt_logprobs = _to_bytes(logprobs, "<f4")
    if body.topk_prompt_logprobs:
        response.topk_prompt_logprobs.CopyFrom(_top_logprobs(scored, prompt_length, body.topk_prompt_logprobs))
    return response.SerializeToString()


def _top_logprobs(tokens: Sequence[SampledToken], length: int, k: int) -> pb.TopkLogprobs:
    """A [length, k] table whose last rows are those of `tokens`. Its other cells are empty."""
    rows = [()] * (length - len(tokens)) + [tuple(token.top_logprobs) for token in tokens]
    ids, logprobs = zip(*(cell for row in rows for cell in (*row, *[_ABSENT] * k)[:k]), strict=True)
    return pb.TopkLogprobs(token_ids=_to_bytes(ids, "<i4"), logprobs=_to_bytes(logprobs, "<f4"), k=k, length=length)


def _to_bytes(values: Any, dtype: str) -> bytes:
    return np.asarray(values, dtype).tobytes()
