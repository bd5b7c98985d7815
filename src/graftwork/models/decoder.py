"""The decoder that every family configures. Its modules have the same names as in transformers.

Shapes: T tokens, N output rows, H hidden size, V vocabulary.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, LoraContext, PaddedVocabMask, Targets
from graftwork.config.settings import Quantize, Recompute
from graftwork.distributed.collectives import SINGLE_RANK
from graftwork.distributed.mesh import Mesh
from graftwork.distributed.sharding import Region, ShardSpec
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.logprobs import frozen_head_logprobs, recomputed_logprobs
from graftwork.kernels.runtime import Runtime
from graftwork.layers.base import QuantizableModule, WeightFormat
from graftwork.layers.linear import GateLinear, Linear, TPSplit
from graftwork.layers.moe import RoutingInfo
from graftwork.layers.norm import AttentionResidual, RMSNorm
from graftwork.layers.recurrent import ShortConvolution
from graftwork.models.base import ShardedModel
from graftwork.models.partition import stage_layers
from graftwork.models.protocol import LayerState
from graftwork.models.quantization import WeightRole, choose_weight_format, usable_checkpoint_format
from graftwork.models.spec import DecoderSpec

# With attention residuals, the values that the residual stream had at the start of each block of layers. Else empty.
BlockResiduals = tuple[Tensor, ...]


class DecoderLayer(nn.Module):
    """A mixer and a feed-forward block, each of which reads the residual stream through a norm and adds to it."""

    def __init__(self, index: int, decoder: DecoderSpec, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        self.index = index
        self.spec = spec = decoder.layers[index]
        self.residual_scale = decoder.residual_scale
        self.starts_block = decoder.num_block_residuals(index + 1) > decoder.num_block_residuals(index)
        hidden_size, eps = decoder.hidden_size, decoder.norm_eps
        self.input_layernorm = RMSNorm(hidden_size, eps, mesh, zero_centered=decoder.zero_centered_norms)
        self.add_module(spec.mixer.name, spec.mixer.build(hidden_size, index, runtime, mesh))
        self.post_attention_layernorm = RMSNorm(hidden_size, eps, mesh, zero_centered=decoder.zero_centered_norms)
        self.add_module(spec.feed_forward.name, spec.feed_forward.build(hidden_size, runtime, mesh))
        if spec.output_conv_size:
            channels = ShardSpec(Region.full([hidden_size]), dp_group=mesh.dp)
            self.attn_sconv = ShortConvolution(channels, spec.output_conv_size)
            self.mlp_sconv = ShortConvolution(channels, spec.output_conv_size)
        self.mixer_residual, self.mlp_residual = (
            AttentionResidual(self, name, hidden_size, eps, mesh) if decoder.residual_block_size else None
            for name in ("self_attention", "mlp")
        )

    def forward(
        self, x: Tensor, residuals: BlockResiduals, batch: ForwardBatch, outputs: Tensor | None, recompute: Recompute
    ) -> tuple[Tensor, RoutingInfo | None]:
        """With `outputs`, only those tokens go through the feed-forward block, and only they are returned."""
        spec, is_selective = self.spec, recompute == "selective"
        x, hidden = maybe_checkpoint(self._mix, x, residuals, batch, is_selective, recompute=recompute == "attention")
        if spec.output_conv_size:
            hidden = self.attn_sconv(hidden, batch)
        update: Tensor | None = hidden  # what has yet to be added to the residual stream
        if self.starts_block:  # save the residual stream, as the caller also does, and start it anew
            x, update, residuals = hidden, None, (*residuals, x)
        elif outputs is not None or self.mlp_residual:
            x, update = x.add(hidden, alpha=self.residual_scale), None

        lora = batch.lora
        replayed = None if batch.routes is None else batch.routes[:, self.index]
        if outputs is not None:
            x = x.index_select(0, outputs)
            residuals = _select_rows(residuals, outputs)
            lora = lora.select(outputs)
            replayed = None if replayed is None else replayed[outputs]
        if self.mlp_residual:
            hidden = self.post_attention_layernorm(self.mlp_residual([*residuals, x]))
        else:
            x, hidden = self.post_attention_layernorm.read_stream(x, update, self.residual_scale)
        del update
        hidden, routing = getattr(self, spec.feed_forward.name)(hidden, lora, replayed, is_selective)
        if spec.output_conv_size:
            hidden = self.mlp_sconv(hidden, batch)
        return x.add(hidden, alpha=self.residual_scale), routing

    def _mix(self, x: Tensor, residuals: BlockResiduals, batch: ForwardBatch, recompute: bool) -> tuple[Tensor, Tensor]:
        """Return the residual stream and the mixer's output."""
        if self.mixer_residual:
            hidden = self.input_layernorm(self.mixer_residual([*residuals, x]))
        else:
            x, hidden = self.input_layernorm.read_stream(x)
        return x, getattr(self, self.spec.mixer.name)(hidden, batch, recompute)


def _select_rows(residuals: BlockResiduals, rows: Tensor) -> BlockResiduals:
    return tuple(residual.index_select(0, rows) for residual in residuals)


class VocabParallelEmbedding(QuantizableModule):
    """TP splits the vocabulary. Each rank gives zeros for the other ranks' tokens, and an all-reduce sums them."""

    def __init__(self, spec: DecoderSpec, mesh: Mesh) -> None:
        region = Region.full([spec.vocab_size, spec.hidden_size]).split(0, mesh.tp.rank, mesh.tp.size)
        pp_group = mesh.tied_embedding if spec.tie_word_embeddings else SINGLE_RANK
        super().__init__(ShardSpec(region, dp_group=mesh.dp, pp_group=pp_group))
        self.tp, self.scale = mesh.tp, spec.embedding_scale
        self.local_ids = mesh.tp.shard_range(spec.vocab_size)
        self.embed_norm = RMSNorm(spec.hidden_size, spec.norm_eps, mesh) if spec.normalizes_embedding else nn.Identity()
        pad_id = None if spec.pad_token_id is None else spec.pad_token_id % spec.vocab_size
        self.padding_row = self.local_ids.index(pad_id) if pad_id is not None and pad_id in self.local_ids else None
        self.read_rows: Callable[[Tensor], Tensor] | None = None  # looks up rows, if the table is offloaded

    def forward(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        offsets = tokens - self.local_ids.start
        rows = offsets.clamp(0, len(self.local_ids) - 1)
        if self.read_rows:
            local = self.read_rows(rows)
        else:  # in the stored dtype, so that only the selected rows are cast
            local = F.embedding(rows, self.dense_weight(self.weight.dtype), self.padding_row)
        local = local * (rows == offsets)[:, None]
        embedded = self.tp.reduce_from_tp(local.to(torch.promote_types(local.dtype, dtype)))
        return self.embed_norm((embedded * self.scale).to(dtype))


class Backbone(nn.Module):
    """Holds everything but the head, as `model` does in transformers."""

    def __init__(self, spec: DecoderSpec, stage: range, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        if mesh.is_first_stage or (mesh.is_last_stage and spec.tie_word_embeddings):
            self.embed_tokens = VocabParallelEmbedding(spec, mesh)
        # Layers are keyed by their global index, so that a pipeline stage keeps its parameters' names.
        self.layers = nn.ModuleDict({str(index): DecoderLayer(index, spec, runtime, mesh) for index in stage})
        self.output_residual: AttentionResidual | None = None
        if mesh.is_last_stage:
            self.norm = RMSNorm(spec.hidden_size, spec.norm_eps, mesh, zero_centered=spec.zero_centered_norms)
            if spec.residual_block_size:
                self.output_residual = AttentionResidual(self, "output_attn", spec.hidden_size, spec.norm_eps, mesh)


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

    def forward(
        self,
        inputs: Tensor,
        batch: ForwardBatch,
        outputs: Tensor | None = None,
        targets: Targets | None = None,
        recompute: Recompute = "none",
        route_all: bool = False,
    ) -> tuple[Tensor, dict[int, RoutingInfo]]:
        state, routings = self.embed(inputs), {}
        for index in self.stage:
            state, routing = self.run_layer(index, state, batch, None if route_all else outputs, recompute)
            if routing is not None:
                routings[index] = routing
        if not self.mesh.is_last_stage:
            return (torch.cat(state, dim=1) if len(state) > 1 else state[0]), routings
        return self.finish(state, batch, outputs, targets, route_all), routings

    def embed(self, inputs: Tensor) -> LayerState:
        x = self.model.embed_tokens(inputs, self.runtime.dtype) if self.mesh.is_first_stage else inputs
        if x.shape[1] > self.spec.hidden_size:  # the previous stage sent its block residuals beside x
            return tuple(map(Tensor.contiguous, x.split(self.spec.hidden_size, dim=1)))
        return (x,)

    def run_layer(
        self, index: int, state: LayerState, batch: ForwardBatch, outputs: Tensor | None, recompute: Recompute = "none"
    ) -> tuple[LayerState, RoutingInfo | None]:
        layer, x, residuals = self.model.layers[str(index)], state[0], state[1:]
        rows = outputs if self.spec.prunes_last_block and index == len(self.spec.layers) - 1 else None
        y, routing = maybe_checkpoint(layer, x, residuals, batch, rows, recompute, recompute=recompute == "full")
        return ((y, *residuals, x) if layer.starts_block else (y, *residuals)), routing

    def finish(
        self,
        state: LayerState,
        batch: ForwardBatch,
        outputs: Tensor | None,
        targets: Targets | None,
        route_all: bool = False,
    ) -> Tensor:
        model, x, residuals = self.model, state[0], state[1:]
        if outputs is not None:
            x = x if self.spec.prunes_last_block and not route_all else x.index_select(0, outputs)
            residuals = _select_rows(residuals, outputs)
        x = model.norm(model.output_residual([*residuals, x]) if model.output_residual else x)
        if targets is None or outputs is None:
            return x
        return self._target_logprobs(x, targets, batch.lora.select(outputs))

    def compute_logits(self, hidden: Tensor, temperatures: Tensor, lora: LoraContext) -> Tensor:
        local_logits = self.lm_head(self._apply_temperature(hidden, temperatures), lora)
        logits = self.mesh.tp.all_gather_columns(local_logits, self.spec.vocab_size)
        return logits[:, : self.spec.vocab_size - self.spec.head_padding].float()

    def layer_parameters(self, index: int) -> Iterator[nn.Parameter]:
        return self.model.layers[str(index)].parameters()

    def set_weight_formats(self, quantize: Quantize, stored: Callable[[str], WeightFormat | None]) -> None:
        for path, module in self.named_modules():
            if not isinstance(module, QuantizableModule):
                continue
            role: WeightRole = "router" if isinstance(module, GateLinear) else "projection"
            if path in ("model.embed_tokens", "lm_head"):
                role = "embedding"
                path = "model.embed_tokens" if self.spec.tie_word_embeddings else path
            in_checkpoint = usable_checkpoint_format(stored(self._hf_name(path)), self.runtime)
            if weight_format := choose_weight_format(quantize, role, in_checkpoint):
                module.set_weight_format(weight_format)

    def _hf_name(self, path: str) -> str:
        """Replace the leading `model` or `lm_head` by the prefix that it has in this family."""
        root, dot, rest = path.partition(".")
        return (self.spec.backbone_name if root == "model" else self.spec.head_name) + dot + rest

    def _target_logprobs(self, hidden: Tensor, targets: Targets, lora: LoraContext) -> Tensor:
        head, tp = self.lm_head, self.mesh.tp
        hidden = tp.copy_to_tp(self._apply_temperature(hidden, targets.temperatures))
        vocab_size, padding = self.spec.vocab_size, self.spec.head_padding
        mask = PaddedVocabMask(vocab_size - padding, targets.kept, hidden.device) if padding else targets.kept
        arguments = targets.tokens, vocab_size, mask, tp
        if any(map(head.lora_layers, lora.adapters)) or (head.weight.requires_grad and torch.is_grad_enabled()):
            return recomputed_logprobs(lambda x, rows: head(x, lora.select(rows)), hidden, *arguments)
        return frozen_head_logprobs(hidden, head.read_weight(hidden.dtype), *arguments, head.kernels)

    def _apply_temperature(self, hidden: Tensor, temperatures: Tensor) -> Tensor:
        """The head is linear, so scaling its input does the same as scaling its much larger logits."""
        return (hidden * (self.spec.logit_scale / temperatures)[:, None]).to(hidden.dtype)
