"""The decoder that every family configures. Its modules have the same names as in transformers.

Shapes: T tokens, N output rows, H hidden size, V vocabulary.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, LoraContext, PaddedVocabMask, Targets
from graftwork.config.sections.training import Recompute
from graftwork.config.settings import Quantize
from graftwork.distributed.mesh import Mesh
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.logprobs import LogitCap, frozen_head_logprobs, recomputed_logprobs
from graftwork.kernels.runtime import Runtime
from graftwork.layers.adaptable import AdaptableModule
from graftwork.layers.base import QuantizableModule, WeightFormat
from graftwork.layers.embedding import VocabParallelEmbedding
from graftwork.layers.hyper_connection import HyperConnection
from graftwork.layers.linear import GateLinear, Linear, TPSplit
from graftwork.layers.moe import RoutingInfo
from graftwork.layers.norm import AttentionResidual, RMSNorm, StreamNorm
from graftwork.models.base import ShardedModel
from graftwork.models.decoder_layer import SideInputs, build_layer, select_rows
from graftwork.models.partition import stage_layers
from graftwork.models.protocol import LayerState
from graftwork.models.quantization import WeightRole, choose_weight_format, usable_checkpoint_format
from graftwork.models.spec import DecoderSpec


class Backbone(nn.Module):
    """Holds everything but the head, as `model` does in transformers."""

    def __init__(self, spec: DecoderSpec, stage: range, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        norm_eps = spec.norm_eps if spec.normalizes_embedding else None
        table = partial(VocabParallelEmbedding, mesh=mesh, pad_token_id=spec.pad_token_id, norm_eps=norm_eps)
        if mesh.is_first_stage or (mesh.is_last_stage and spec.tie_word_embeddings):
            self.embed_tokens = table(
                spec.vocab_size, spec.hidden_size, scale=spec.embedding_scale, is_tied=spec.tie_word_embeddings
            )
        if mesh.is_first_stage and (inputs := spec.layer_inputs):
            width, is_short = inputs.num_layers * inputs.width, inputs.vocab_size < spec.vocab_size
            self.embed_tokens_per_layer = table(inputs.vocab_size, width, scale=inputs.width**0.5, is_short=is_short)
            self.per_layer_model_projection = Linear(spec.hidden_size, width, mesh)
            self.per_layer_projection_norm = RMSNorm(inputs.width, spec.norm_eps, mesh)
        # Layers are keyed by their global index, so that a pipeline stage keeps its parameters' names.
        self.layers = nn.ModuleDict({str(index): build_layer(index, spec, runtime, mesh) for index in stage})
        self.output_residual: AttentionResidual | None = None
        if mesh.is_last_stage and (connections := spec.hyper_connections):
            self.hyper_connection_mixer = HyperConnection(connections, spec.hidden_size, spec.norm_eps, mesh, False)
        elif mesh.is_last_stage:
            self.norm = StreamNorm(spec.hidden_size, spec.norm_eps, mesh, zero_centered=spec.zero_centered_norms)
            if spec.residual_block_size:
                self.output_residual = AttentionResidual(self, "output_attn", spec.hidden_size, spec.norm_eps, mesh)

    def layer_inputs(self, embedded: Tensor, looked_up: Tensor, lora: LoraContext) -> list[Tensor]:
        """Each layer's input: its share of a token's row in the second table, and of a projection of its embedding."""
        norm = self.per_layer_projection_norm
        projected = self.per_layer_model_projection(embedded, lora) * embedded.shape[1] ** -0.5
        by_layer = norm(projected.unflatten(1, (-1, len(norm.weight))))
        return [share.contiguous() for share in ((by_layer + looked_up.view_as(by_layer)) * 0.5**0.5).unbind(1)]


class Decoder(ShardedModel):
    """One rank's shard of the model, or without a mesh all of it. It implements `CausalLM`, which documents its use."""

    def __init__(self, spec: DecoderSpec, runtime: Runtime, mesh: Mesh | None = None) -> None:
        super().__init__(runtime, mesh)
        self.spec, mesh = spec, self.mesh
        self.stage = stage_layers(spec, mesh.pp.size)[mesh.pp.rank]
        with torch.device("meta"):
            self.model = Backbone(spec, self.stage, runtime, mesh)
            if mesh.is_last_stage:
                self.lm_head = Linear(spec.hidden_size, spec.vocab_size, mesh, TPSplit("column", mesh.tp))
        if spec.tie_word_embeddings and mesh.is_last_stage:
            self.lm_head.weight = self.model.embed_tokens.weight
        self._hand_out_kernels()

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.model.layers.values())

    @property
    def lookup_tables(self) -> list[VocabParallelEmbedding]:
        """The embeddings of which a pass reads only its tokens' rows. A tied one is also the head, and is left out."""
        tied = self.model.embed_tokens if self.spec.tie_word_embeddings else None
        tables = (module for module in self.model.children() if isinstance(module, VocabParallelEmbedding))
        return [table for table in tables if table is not tied]

    def forward(
        self,
        inputs: Tensor,
        batch: ForwardBatch,
        outputs: Tensor | None = None,
        targets: Targets | None = None,
        recompute: Recompute = "none",
        route_all: bool = False,
    ) -> tuple[Tensor, dict[int, RoutingInfo]]:
        state, routings = self.embed(inputs, batch.lora), {}
        for index in self.stage:
            state, routing = self.run_layer(index, state, batch, None if route_all else outputs, recompute)
            if routing is not None:
                routings[index] = routing
        if not self.mesh.is_last_stage:
            state = state[: len(self.spec.stage_input_widths(self.stage.stop))]
            return (torch.cat(state, dim=1) if len(state) > 1 else state[0]), routings
        return self.finish(state, batch, outputs, targets, route_all), routings

    def embed(self, inputs: Tensor, lora: LoraContext) -> LayerState:
        """A state is the residual stream, its saved values, the per-layer inputs, and stored keys and values."""
        model, dtype = self.model, self.runtime.dtype
        if not self.mesh.is_first_stage:
            widths = self.spec.stage_input_widths(self.stage.start)
            return tuple(map(Tensor.contiguous, inputs.split(widths, dim=1))) if len(widths) > 1 else (inputs,)
        x = model.embed_tokens(inputs, dtype, lora)
        if self.spec.hyper_connections:
            x = x.repeat(1, self.spec.hyper_connections.streams)
        return (x, model.embed_tokens_per_layer(inputs, dtype, lora)) if self.spec.layer_inputs else (x,)

    def run_layer(
        self, index: int, state: LayerState, batch: ForwardBatch, outputs: Tensor | None, recompute: Recompute = "none"
    ) -> tuple[LayerState, RoutingInfo | None]:
        spec, layer, x = self.spec, self.model.layers[str(index)], state[0]
        if index == 0 and spec.layer_inputs:  # here and not in `embed`, since its projection may have an adapter
            state = x, *self.model.layer_inputs(x, state[1], batch.lora)
        inputs_start = 1 + spec.num_block_residuals(index)
        kv_start = inputs_start + spec.num_layer_inputs(index)
        residuals, inputs, stored = state[1:inputs_start], state[inputs_start:kv_start], state[kv_start:]
        side = SideInputs(residuals, inputs[0] if inputs else None)
        if (source := spec.kv_sources.get(index)) is not None:
            start = 2 * sum(earlier.kv_sharing == "store" for earlier in spec.layers[self.stage.start : source])
            side = side._replace(kv=stored[start : start + 2])
        rows = outputs if spec.prunes_last_block and index == len(spec.layers) - 1 else None
        arguments = x, side, batch, None if batch.is_split else rows, recompute  # shards must stay equally long
        y, routing, kv = maybe_checkpoint(layer, *arguments, recompute=recompute == "full")
        if routing and batch.unpadded:
            routing = self._as_if_unsplit(routing, batch, rows)
        return (y, *residuals, *([x] if layer.starts_block else ()), *inputs[1:], *stored, *kv), routing

    def finish(
        self,
        state: LayerState,
        batch: ForwardBatch,
        outputs: Tensor | None,
        targets: Targets | None,
        route_all: bool = False,
    ) -> Tensor:
        model, x, residuals = self.model, state[0], state[1 : 1 + self.spec.num_block_residuals(self.spec.num_layers)]
        lora, is_sharded = batch.lora, batch.lora.is_sharded
        if outputs is not None and not is_sharded:
            is_pruned = self.spec.prunes_last_block and not route_all and not batch.is_split
            x = x if is_pruned else x.index_select(0, outputs)
            residuals, lora = select_rows(residuals, outputs), lora.select(outputs)
        if self.spec.hyper_connections:
            x, _ = model.hyper_connection_mixer.read(x, lora)
        else:
            x = model.norm.normalize(model.output_residual([*residuals, x]) if model.output_residual else x, lora)
        if is_sharded or targets:
            x = self.mesh.tp.copy_to_tp(x, is_sharded)
        if outputs is not None and is_sharded:
            x, lora = x.index_select(0, outputs), lora.without_shard.select(outputs)
        return x if targets is None or outputs is None else self._target_logprobs(x, targets, lora)

    def compute_logits(self, hidden: Tensor, temperatures: Tensor | None, lora: LoraContext) -> Tensor:
        hidden, cap = self._head_input(hidden, temperatures)
        logits = self.mesh.tp.all_gather_columns(self.lm_head(hidden, lora), self.spec.vocab_size)
        logits = logits[:, : self.spec.vocab_size - self.spec.head_padding].float()
        return cap(logits) if cap else logits

    def adaptable_modules(self) -> dict[str, AdaptableModule]:
        """The last pipeline stage has a tied embedding only as its head's weight, and looks nothing up in it."""
        unused = None if self.mesh.is_first_stage else getattr(self.model, "embed_tokens", None)
        return {name: module for name, module in super().adaptable_modules().items() if module is not unused}

    def layer_parameters(self, index: int) -> Iterator[nn.Parameter]:
        yield from self.model.layers[str(index)].parameters()
        if index == 0 and self.spec.layer_inputs:
            yield from self.model.per_layer_model_projection.parameters()

    def set_weight_formats(self, quantize: Quantize, stored: Callable[[str], WeightFormat | None]) -> None:
        for path, module in self.named_modules():
            if not isinstance(module, QuantizableModule):
                continue
            role: WeightRole = "router" if isinstance(module, GateLinear) else "projection"
            asked = quantize
            if path == "model.embed_tokens_per_layer":  # it is never rounded, since a merge would not round it
                role, asked = "embedding", "none" if quantize == "none" else "auto"
            elif path in ("model.embed_tokens", "lm_head"):
                role = "embedding"
                path = "model.embed_tokens" if self.spec.tie_word_embeddings else path
            in_checkpoint = usable_checkpoint_format(stored(self._hf_name(path)), self.runtime)
            if weight_format := choose_weight_format(asked, role, in_checkpoint):
                module.set_weight_format(weight_format)

    def _as_if_unsplit(self, routing: RoutingInfo, batch: ForwardBatch, pruned_to: Tensor | None) -> RoutingInfo:
        """Counts the tokens that one process would have routed: no padding, and in a pruned block only the outputs."""
        assert batch.unpadded
        tokens, outputs = batch.unpadded
        routing = routing.counting_only(slice(tokens) if pruned_to is None else pruned_to[:outputs])
        if routing.probabilities is None:
            return routing
        first = batch.lora.token_shard.start if batch.lora.token_shard else 0
        sums = routing.probabilities[: max(0, tokens - first)].sum(0, keepdim=True)
        return routing._replace(probabilities=self.mesh.sequence.reduce_from_tp(sums))

    def _hf_name(self, path: str) -> str:
        """Replace the leading `model` or `lm_head` by the prefix that it has in this family."""
        root, dot, rest = path.partition(".")
        return (self.spec.backbone_name if root == "model" else self.spec.head_name) + dot + rest

    def _target_logprobs(self, hidden: Tensor, targets: Targets, lora: LoraContext) -> Tensor:
        head, tp = self.lm_head, self.mesh.tp
        hidden, cap = self._head_input(hidden, targets.temperatures)
        vocab_size, padding = self.spec.vocab_size, self.spec.head_padding
        mask = PaddedVocabMask(vocab_size - padding, targets.kept, hidden.device) if padding else targets.kept
        arguments = targets.tokens, vocab_size, mask, tp

        def logits(x: Tensor, rows: slice) -> Tensor:
            raw = head(x, lora.select(rows))
            return cap(raw, rows) if cap else raw

        if not head.is_frozen(lora) or targets.tokens.ndim > 1:
            return recomputed_logprobs(logits, hidden, *arguments, head.kernels, targets.teacher)
        weight, replaced = head.read_weight(hidden.dtype), head.trained_token_logits(hidden, lora.adapter)
        return frozen_head_logprobs(hidden, weight, *arguments, head.kernels, cap, replaced, targets.teacher)

    def _head_input(self, hidden: Tensor, temperatures: Tensor | None) -> tuple[Tensor, LogitCap | None]:
        """Without a cap the head is linear, so scaling its input does the same as scaling its much larger logits."""
        if temperatures is None:
            if self.spec.logit_scale == 1 and not self.spec.logit_soft_cap:
                return hidden, None
            temperatures = torch.ones(len(hidden), device=hidden.device)
        if self.spec.logit_soft_cap:
            return hidden * self.spec.logit_scale, LogitCap(self.spec.logit_soft_cap, temperatures)
        return (hidden * (self.spec.logit_scale / temperatures)[:, None]).to(hidden.dtype), None
