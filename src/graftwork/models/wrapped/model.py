"""A transformers model behind the engine's model protocol.

The model is called in two halves. The first stops where its backbone returns the hidden states. The second skips the
backbone and starts from some of those states, so that the logits are the model's own and still come a chunk at a time.

Shapes: T tokens, B rows of L tokens, N output rows, H hidden size, V vocabulary.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, KVCacheMetadata, LoraContext, Segment, Targets
from graftwork.config.sections.training import Recompute
from graftwork.config.settings import Quantize
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.logprobs import frozen_head_logprobs, recomputed_logprobs
from graftwork.kernels.runtime import Runtime
from graftwork.layers.base import ShardedModule, StorageKind, WeightFormat
from graftwork.layers.linear import Linear
from graftwork.layers.moe import RoutingInfo
from graftwork.models.base import ShardedModel
from graftwork.models.quantization import choose_weight_format, usable_checkpoint_format
from graftwork.models.wrapped.attention import use_packed_attention
from graftwork.models.wrapped.context import ModelCall, current_call, during
from graftwork.models.wrapped.copies import EmbeddingGraft, NormGraft
from graftwork.models.wrapped.modules import GRAFT, GraftedLinear, graft_projections
from graftwork.models.wrapped.own_cache import OwnCacheRunner
from graftwork.models.wrapped.skeleton import quietly
from graftwork.models.wrapped.spec import WrappedSpec

LAYER_INDEX = re.compile(r"\.\d+\.")  # a few models have several lists of layers
_GATE_NAMES = re.compile(r"(^|\.)(gate|\w*router|\w*experts?_gate|indexer)(\.|$)")
# Mamba 2's scan gives the same for chunks of any size. Without its CUDA kernels, time and memory grow with that size.
_CPU_SCAN_CHUNK = 16


class _BackboneDone(Exception):
    """Ends the first half of a call. It carries the backbone's output."""


class _OwnTensor(NamedTuple):
    """A parameter or stored buffer that transformers' code uses itself, with the dtype and shape that it expects."""

    owner: nn.Module
    name: str
    dtype: torch.dtype
    shape: torch.Size


class WrappedModel(ShardedModel):
    """Implements `CausalLM`, which documents its use. Every rank has all of it, unless FSDP shards it."""

    def __init__(self, spec: WrappedSpec, runtime: Runtime, mesh: Mesh | None = None) -> None:
        super().__init__(runtime, mesh)
        self.spec, self.stage = spec, range(spec.num_layers)
        self.model = model = spec.skeletons.build(runtime.dtype)
        for path in spec.towers:
            model.set_submodule(path, nn.Module())
        # transformers keeps some weights in fp32 whatever the dtype. Their modules stay as they are.
        fp32_names = "|".join(map(re.escape, getattr(model, "_keep_in_fp32_modules_strict", None) or ())) or "(?!)"
        in_fp32 = {name for name in model.state_dict() if re.search(fp32_names, name)}
        kept = {module for path, module in model.named_modules() if f"{path}.weight" in in_fp32}
        graft_projections(model, kept, runtime, self.mesh)
        if not spec.pads_rows:
            use_packed_attention(model)
        for module in model.modules():
            if runtime.device.type == "cpu" and hasattr(module, "ssm_state_size") and hasattr(module, "chunk_size"):
                module.chunk_size = min(module.chunk_size, _CPU_SCAN_CHUNK)

        by_owner = {
            owner: list(self._adopt_tensors(owner, path, in_fp32))
            for path, owner in model.named_modules()
            if not isinstance(owner, ShardedModule)
        }
        for layer in dict.fromkeys(self.layers):
            own = [tensor for owner in layer.modules() for tensor in by_owner.pop(owner, ())]
            layer.forward = partial(_run_layer, layer.forward, own)
        self._outside_layers = [tensor for tensors in by_owner.values() for tensor in tensors]
        self._graft_embedding_and_norms()
        self._hand_out_kernels()
        # The outermost module that the model calls, of those that hold the layers, is its backbone.
        path = spec.layers_path
        while path := path.rpartition(".")[0]:
            holder = model.get_submodule(path)
            holder.forward = partial(_run_backbone, holder.forward)

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.model.get_submodule(self.spec.layers_path))

    @property
    def embedding(self) -> nn.Embedding:
        return self.model.get_input_embeddings()

    @property
    def lm_head(self) -> nn.Module:
        return self.model.get_output_embeddings()

    def forward(
        self,
        inputs: Tensor,
        batch: ForwardBatch,
        outputs: Tensor | None = None,
        targets: Targets | None = None,
        recompute: Recompute = "none",
        route_all: bool = False,
    ) -> tuple[Tensor, dict[int, RoutingInfo]]:
        call = ModelCall(batch.lora, self.kernels, recomputes=recompute == "full")
        if not self.spec.pads_rows:
            hidden = self.run_packed(inputs, batch, call)
        elif isinstance(batch.context, KVCacheMetadata):
            runner = OwnCacheRunner(self.run_adapter, self.spec.own_cache_use)
            hidden = runner.advance(inputs, batch.context, batch.lora)
        else:
            hidden = self._run_padded(inputs, batch.context, call)
        if outputs is not None:
            hidden = hidden.index_select(0, outputs)
        if targets is None or outputs is None:
            return hidden, {}
        return self._target_logprobs(hidden, targets, batch.lora.select(outputs)), {}

    def run_packed(self, tokens: Tensor, batch: ForwardBatch, call: ModelCall) -> Tensor:
        """[T] -> [T, H]. With a mask of ones, transformers does not look for packed rows itself."""
        call.packed, mask = batch, torch.ones_like(tokens)[None]
        arguments = {"position_ids": batch.positions[None], "attention_mask": mask, "use_cache": False}
        return self.run_backbone(call, tokens[None], **arguments)[0].squeeze(0)

    def run_backbone(self, call: ModelCall, tokens: Tensor, **arguments: Any) -> Any:
        """Return the backbone's output for tokens [B, L]. Its first entry is the hidden states [B, L, H]."""
        try:
            with during(call), quietly(), _as_expected(self._outside_layers):
                self.model(input_ids=tokens, **arguments)
        except _BackboneDone as done:
            return done.args[0]
        raise NotImplementedError("it has no backbone apart from its head")

    def run_head(self, hidden: Tensor, lora: LoraContext) -> Tensor:
        """[N, H] -> the model's logits [N, V]"""
        tokens = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
        with during(ModelCall(lora, self.kernels, hidden=hidden[None])), _as_expected(self._outside_layers):
            return self.model(input_ids=tokens, use_cache=False)[0].squeeze(0)

    def compute_logits(self, hidden: Tensor, temperatures: Tensor | None, lora: LoraContext) -> Tensor:
        temperatures = torch.ones(len(hidden), device=hidden.device) if temperatures is None else temperatures
        if head := self._linear_head:
            return head(self._scale(hidden, temperatures), lora).float()
        return self.run_head(hidden, lora).float() / temperatures[:, None]

    def set_weight_formats(self, quantize: Quantize, stored: Callable[[str], WeightFormat | None]) -> None:
        """Only the layers' weights change. Outside them, and where weights are tied, other code reads them too."""
        tied = {name for names in self.tied_names().values() for name in names}
        for name, module in self.quantizable_modules().items():
            if is_layer_projection(name) and f"{name}.weight" not in tied:
                in_checkpoint = usable_checkpoint_format(stored(name), self.runtime)
                if weight_format := choose_weight_format(quantize, "projection", in_checkpoint):
                    module.set_weight_format(weight_format)

    def _hf_name(self, path: str) -> str:
        return ".".join(part for part in path.split(".")[1:] if part != GRAFT)

    def _graft_embedding_and_norms(self) -> None:
        """Only norms of the hidden states get one: those in a layer itself, and those beside the list of layers."""
        embedding: Any = self.embedding
        if isinstance(embedding, nn.Embedding) and _takes_one_input(embedding) and not any(embedding.children()):
            embedding.graft = EmbeddingGraft(embedding, embedding.shards["weight"])  # type: ignore[index,arg-type]
        backbone = self.model.get_submodule(self.spec.layers_path.rpartition(".")[0])
        norms: dict[Any, None] = dict.fromkeys(
            child for parent in (*self.layers, backbone) for child in parent.children()
        )
        for norm in norms:
            shards = vars(norm).get("shards", {})
            is_plain = shards and shards.keys() <= {"weight", "bias"} and not any(norm.children())
            if "Norm" in type(norm).__name__ and is_plain and _takes_one_input(norm):
                norm.graft = NormGraft(norm, shards)

    def _adopt_tensors(self, owner: Any, path: str, in_fp32: set[str]) -> Iterator[_OwnTensor]:
        """Record how a module's own tensors are sharded and stored, as a `ShardedModule` does.

        A buffer that checkpoints store becomes a frozen parameter, so that it is loaded and exported like the rest.
        """
        owner.shards, owner.storage_kinds = {}, {}
        buffers = {
            name: owner._buffers[name] for name in owner._buffers if name not in owner._non_persistent_buffers_set
        }
        for name, tensor in (owner._parameters | buffers).items():
            if tensor is None:
                continue
            is_fp32 = f"{path}.{name}".lstrip(".") in in_fp32 and tensor.is_floating_point()
            expected = _OwnTensor(owner, name, torch.float32 if is_fp32 else tensor.dtype, tensor.shape)
            storage: StorageKind = "compute" if expected.dtype == self.runtime.dtype and tensor.ndim else "fp32"
            if not tensor.requires_grad:
                storage = "fp32_frozen" if tensor.is_floating_point() else tensor.dtype
            if name in buffers or not tensor.ndim:  # a shard needs an axis
                delattr(owner, name)
                setattr(owner, name, nn.Parameter(torch.atleast_1d(tensor.detach()), tensor.requires_grad))
            owner.shards[name] = ShardSpec(Region.full(getattr(owner, name).shape), dp_group=self.mesh.dp_cp)
            owner.storage_kinds[name] = storage
            yield expected

    def _run_padded(self, tokens: Tensor, segments: Sequence[Segment], call: ModelCall) -> Tensor:
        """Each row is padded with its last token. The model is causal, so no mask is needed to hide that."""
        assert all(segment.parent is None for segment in segments) and not call.lora.mapping
        lengths = np.array([segment.length for segment in segments])[:, None]
        columns = np.arange(lengths.max())
        sources = lengths.cumsum(0) - lengths + np.minimum(columns, lengths - 1)  # [B, L] into the flat tokens
        padded, real = (
            torch.from_numpy(indices).to(tokens.device, non_blocking=True)
            for indices in (sources, np.flatnonzero(columns < lengths))
        )
        call.lora = call.lora.select(padded.flatten())
        return self.run_backbone(call, tokens[padded], use_cache=False)[0].flatten(0, 1).index_select(0, real)

    def run_adapter(self, adapter: str | None, tokens: Tensor, **arguments: Any) -> Any:
        return self.run_backbone(ModelCall(LoraContext(adapter), self.kernels), tokens, **arguments)

    def _target_logprobs(self, hidden: Tensor, targets: Targets, lora: LoraContext) -> Tensor:
        head, arguments = self._linear_head, (targets.tokens, self.spec.vocab_size, targets.kept)
        options: dict[str, Any] = {"kernels": self.kernels, "teacher": targets.teacher}
        if head and head.is_frozen(lora) and targets.tokens.ndim == 1:
            scaled = self._scale(hidden, targets.temperatures)
            weight, replaced = head.read_weight(hidden.dtype), head.trained_token_logits(scaled, lora.adapter)
            return frozen_head_logprobs(scaled, weight, *arguments, replaced=replaced, **options)

        def logits(chunk: Tensor, rows: slice) -> Tensor:
            return self.compute_logits(chunk, targets.temperatures[rows], lora.select(rows))

        return recomputed_logprobs(logits, hidden, *arguments, **options)

    @property
    def _linear_head(self) -> Linear | None:
        """The head, if the logits are a multiple of its output. The model's own code is then not needed."""
        return self.lm_head.graft if isinstance(self.lm_head, GraftedLinear) and self.spec.logit_scale else None

    def _scale(self, hidden: Tensor, temperatures: Tensor) -> Tensor:
        """Scaling a linear head's input does the same as scaling its much larger logits."""
        assert self.spec.logit_scale
        return (hidden * (self.spec.logit_scale / temperatures)[:, None]).to(hidden.dtype)


def is_layer_projection(module: str) -> bool:
    """False outside the layers, and for a module that selects or weights what others compute, such as a router."""
    return LAYER_INDEX.search(module) is not None and not _GATE_NAMES.search(module)


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


@contextmanager
def _as_expected(tensors: Sequence[_OwnTensor]) -> Iterator[None]:
    """Shadow each parameter that is stored otherwise, as in fp32 while it is trained, by a differentiable cast."""
    shadowed = []
    for owner, name, dtype, shape in tensors:
        stored = owner._parameters[name]
        if stored is not None and (stored.dtype != dtype or stored.shape != shape) and name not in vars(owner):
            vars(owner)[name] = stored.to(dtype).view(shape)
            shadowed.append((owner, name))
    try:
        yield
    finally:
        for owner, name in shadowed:
            del vars(owner)[name]


def _run_layer(forward: Callable[..., Any], tensors: Sequence[_OwnTensor], *arguments: Any, **keywords: Any) -> Any:
    call = current_call()

    def run(*arguments: Any) -> Any:
        with during(call), _as_expected(tensors):  # recomputation runs outside the model's call
            return forward(*arguments, **keywords)

    return maybe_checkpoint(run, *arguments, recompute=call.recomputes)


def _run_backbone(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    call = current_call()
    if call.hidden is not None:
        return _HiddenStatesOnly(call.hidden)
    if call.is_in_backbone:
        return forward(*arguments, **keywords)
    call.is_in_backbone = True
    raise _BackboneDone(forward(*arguments, **keywords))


class _HiddenStatesOnly(tuple[Tensor]):
    """Reads like a backbone's output, by index or by name. It has no cache, attention maps or anything else."""

    def __new__(cls, hidden: Tensor) -> "_HiddenStatesOnly":
        return super().__new__(cls, (hidden,))

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
