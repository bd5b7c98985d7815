"""One layer of the decoder. Its specs say which blocks and norms it has, and what they are called."""

from typing import NamedTuple

from torch import Tensor, nn

from graftwork.batch.forward_batch import ForwardBatch, LoraContext
from graftwork.config.sections.training import Recompute
from graftwork.distributed.mesh import Mesh
from graftwork.kernels.autograd import maybe_checkpoint
from graftwork.kernels.runtime import Runtime
from graftwork.layers.attention import KeysAndValues
from graftwork.layers.base import ShardedModule
from graftwork.layers.hyper_connection import HyperConnection
from graftwork.layers.linear import Linear
from graftwork.layers.moe import MoeSpec, RoutingInfo
from graftwork.layers.norm import AttentionResidual, RMSNorm, StreamNorm
from graftwork.layers.recurrent import ShortConvolution
from graftwork.models.spec import DecoderSpec

# With attention residuals, the values that the residual stream had at the start of each block of layers. Else empty.
BlockResiduals = tuple[Tensor, ...]


class SideInputs(NamedTuple):
    """What a layer reads beside the residual stream."""

    residuals: BlockResiduals = ()
    layer_input: Tensor | None = None  # its share of the per-layer embedding
    kv: KeysAndValues = ()  # those of an earlier layer, if it reuses them


LayerOutput = tuple[Tensor, RoutingInfo | None, KeysAndValues]  # the last is empty unless the layer stores them


class DecoderLayer(ShardedModule):
    """A mixer and a feed-forward block, each of which reads the residual stream and adds to it."""

    layer_scalar: nn.Parameter

    def __init__(self, index: int, decoder: DecoderSpec, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        self.index, self.tp = index, mesh.tp
        self.spec = spec = decoder.layers[index]
        self.residual_scale, self.input_spec = decoder.residual_scale, decoder.layer_inputs
        self.starts_block = decoder.num_block_residuals(index + 1) > decoder.num_block_residuals(index)
        hidden_size, eps = decoder.hidden_size, decoder.norm_eps

        def add_norms(*names: str | None) -> None:
            for name in filter(None, names):
                self.add_module(name, StreamNorm(hidden_size, eps, mesh, zero_centered=decoder.zero_centered_norms))

        add_norms(spec.norms.before_mixer)
        cache_layer = decoder.kv_sources.get(index, index)
        self.add_module(spec.mixer.name, spec.mixer.build(hidden_size, cache_layer, runtime, mesh))
        add_norms(spec.norms.after_mixer, spec.norms.before_feed_forward)
        self.add_module(spec.feed_forward.name, block := spec.feed_forward.build(hidden_size, runtime, mesh))
        if isinstance(spec.feed_forward, MoeSpec) and spec.feed_forward.is_inline:
            self._adopt_children(block)
        add_norms(spec.norms.after_feed_forward)
        if spec.output_conv_size:
            self.attn_sconv, self.mlp_sconv = (
                ShortConvolution(mesh.replicated([hidden_size]), spec.output_conv_size, mesh.cp) for _ in range(2)
            )
        self.mixer_residual, self.mlp_residual = (
            AttentionResidual(self, name, hidden_size, eps, mesh) if decoder.residual_block_size else None
            for name in ("self_attention", "mlp")
        )
        if self.input_spec:
            self.per_layer_input_gate = Linear(hidden_size, self.input_spec.width, mesh)
            self.per_layer_projection = Linear(self.input_spec.width, hidden_size, mesh)
            self.post_per_layer_input_norm = RMSNorm(hidden_size, eps, mesh)
        if spec.scaled:
            self.add_parameter("layer_scalar", mesh.replicated([1]), "fp32_frozen")

    def forward(
        self, x: Tensor, side: SideInputs, batch: ForwardBatch, outputs: Tensor | None, recompute: Recompute
    ) -> LayerOutput:
        """With `outputs`, only those tokens go through the feed-forward block, and only they are returned."""
        spec, is_selective, (residuals, layer_input, _) = self.spec, recompute == "selective", side
        x, hidden, kv = maybe_checkpoint(self._mix, x, side, batch, is_selective, recompute=recompute == "attention")
        if spec.output_conv_size:
            hidden = self._convolve(self.attn_sconv, hidden, batch)
        update: Tensor | None = hidden  # what has yet to be added to the residual stream
        if self.starts_block:  # save the residual stream, as the caller also does, and start it anew
            x, update, residuals = hidden, None, (*residuals, x)
        elif outputs is not None or self.mlp_residual:
            x, update = self.kernels.add(x, hidden, self.residual_scale), None

        lora, replayed = _for_rows(batch, self.index, outputs)
        if outputs is not None:
            x, residuals = x.index_select(0, outputs), select_rows(residuals, outputs)
            layer_input = None if layer_input is None else layer_input.index_select(0, outputs)
        if self.mlp_residual:
            hidden = self._normalize(spec.norms.before_feed_forward, self.mlp_residual([*residuals, x]), lora)
        else:
            x, hidden = self._read_stream(spec.norms.before_feed_forward, x, update, lora)
        del update
        hidden, routing = getattr(self, spec.feed_forward.name)(hidden, lora, replayed, is_selective)
        if spec.output_conv_size:
            hidden = self._convolve(self.mlp_sconv, hidden, batch)
        x = self.kernels.add(x, self._normalize(spec.norms.after_feed_forward, hidden, lora), self.residual_scale)
        if self.input_spec and layer_input is not None:
            gated = self.kernels.activate(self.input_spec.activation, self.per_layer_input_gate(x, lora), layer_input)
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated, lora))
        return (x * self.layer_scalar[0] if spec.scaled else x), routing, kv

    def _mix(
        self, x: Tensor, side: SideInputs, batch: ForwardBatch, recompute: bool
    ) -> tuple[Tensor, Tensor, KeysAndValues]:
        """Return the residual stream, the mixer's output, and any keys and values that later layers reuse."""
        spec, mixer = self.spec, getattr(self, self.spec.mixer.name)
        if self.mixer_residual:
            hidden = self._normalize(spec.norms.before_mixer, self.mixer_residual([*side.residuals, x]), batch.lora)
        else:
            x, hidden = self._read_stream(spec.norms.before_mixer, x, None, batch.lora)
        hidden, kv = mixer.with_kv(hidden, batch, side.kv) if spec.kv_sharing else (mixer(hidden, batch, recompute), ())
        return x, self._normalize(spec.norms.after_mixer, hidden, batch.lora), kv if spec.kv_sharing == "store" else ()

    def _convolve(self, convolution: ShortConvolution, x: Tensor, batch: ForwardBatch) -> Tensor:
        """A convolution reads the tokens before a shard too."""
        shard = batch.lora.token_shard
        return convolution(x, batch) if shard is None else convolution(self.tp.copy_to_tp(x, True), batch)[shard]

    def _normalize(self, norm: str | None, x: Tensor, lora: LoraContext) -> Tensor:
        return getattr(self, norm).normalize(x, lora) if norm else x

    def _read_stream(
        self, norm: str | None, x: Tensor, update: Tensor | None, lora: LoraContext
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream with any `update` added, and the input of the next block."""
        if norm:
            return getattr(self, norm).read_stream(x, update, 1.0 if update is None else self.residual_scale, lora)
        x = x if update is None else self.kernels.add(x, update, self.residual_scale)
        return x, x

    def _adopt_children(self, block: nn.Module) -> None:
        """Register a block's modules here. The block keeps plain references, so that each has only one name."""
        for name, child in list(block.named_children()):
            delattr(block, name)
            vars(block)[name] = child
            self.add_module(name, child)


class HyperConnectionLayer(nn.Module):
    """A layer whose blocks read and add to several residual streams. It is called as `DecoderLayer` is."""

    starts_block = False

    def __init__(self, index: int, decoder: DecoderSpec, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        assert decoder.hyper_connections
        self.index, hidden_size = index, decoder.hidden_size
        self.spec = spec = decoder.layers[index]
        self.add_module(spec.mixer.name, spec.mixer.build(hidden_size, index, runtime, mesh))
        self.add_module(spec.feed_forward.name, spec.feed_forward.build(hidden_size, runtime, mesh))
        self.attn_hyper_connection, self.mlp_hyper_connection = (
            HyperConnection(decoder.hyper_connections, hidden_size, decoder.norm_eps, mesh, writes=True)
            for _ in range(2)
        )

    def forward(
        self, x: Tensor, side: SideInputs, batch: ForwardBatch, outputs: Tensor | None, recompute: Recompute
    ) -> LayerOutput:
        x = maybe_checkpoint(self._mix, x, batch, recompute == "selective", recompute=recompute == "attention")
        x = x if outputs is None else x.index_select(0, outputs)
        lora, replayed = _for_rows(batch, self.index, outputs)
        hidden, normalized = self.mlp_hyper_connection.read(x, lora)
        hidden, routing = getattr(self, self.spec.feed_forward.name)(hidden, lora, replayed, recompute == "selective")
        return self.mlp_hyper_connection.write(x, normalized, hidden, lora), routing, ()

    def _mix(self, x: Tensor, batch: ForwardBatch, recompute: bool) -> Tensor:
        hidden, normalized = self.attn_hyper_connection.read(x, batch.lora)
        hidden = getattr(self, self.spec.mixer.name)(hidden, batch, recompute)
        return self.attn_hyper_connection.write(x, normalized, hidden, batch.lora)


def build_layer(index: int, spec: DecoderSpec, runtime: Runtime, mesh: Mesh) -> nn.Module:
    return (HyperConnectionLayer if spec.hyper_connections else DecoderLayer)(index, spec, runtime, mesh)


def _for_rows(batch: ForwardBatch, layer: int, outputs: Tensor | None) -> tuple[LoraContext, Tensor | None]:
    """The adapters of the tokens that go through a feed-forward block, and any experts to replay for them."""
    replayed = None if batch.routes is None else batch.routes[batch.lora.token_shard or slice(None), layer]
    if outputs is None:
        return batch.lora, replayed
    return batch.lora.select(outputs), None if replayed is None else replayed[outputs]


def select_rows(residuals: BlockResiduals, rows: Tensor) -> BlockResiduals:
    return tuple(residual.index_select(0, rows) for residual in residuals)
