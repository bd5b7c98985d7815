"""One layer of the decoder: a mixer, a feed-forward block, and the rule that joins them to the residual stream."""

from torch import Tensor, nn

from graftwork.batch.layout import Layout
from graftwork.models.spec import DecoderSpec
from graftwork.nn.convolution import ShortConvolution
from graftwork.nn.moe import Routing
from graftwork.nn.norm import RMSNorm
from graftwork.nn.residual import ResidualMix
from graftwork.ops.runtime import Runtime
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard

Bank = tuple[Tensor, ...]  # under attention residuals, the running sum as each block of layers found it


class Layer(nn.Module):
    def __init__(self, index: int, decoder: DecoderSpec, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        spec, sizes = decoder.layers[index], (decoder.hidden, decoder.norm_eps, mesh)
        self.index, self.spec, self.residual_scale = index, spec, decoder.residual_scale
        self.starts_block = decoder.banked(index + 1) > decoder.banked(index)
        self.input_layernorm = RMSNorm(*sizes, around_one=decoder.norms_around_one)
        self.add_module(spec.mixer.name, spec.mixer.build(decoder.hidden, index, runtime, mesh))
        self.post_attention_layernorm = RMSNorm(*sizes, around_one=decoder.norms_around_one)
        self.add_module(spec.feed_forward.name, spec.feed_forward.build(decoder.hidden, runtime, mesh))
        if spec.output_taps:
            channels = Shard(Region.whole([decoder.hidden]), replicas=mesh.data)
            self.attn_sconv, self.mlp_sconv = (ShortConvolution(channels, spec.output_taps) for _ in range(2))
        self.mixes = [ResidualMix(self, name, *sizes) for name in ("self_attention", "mlp") if decoder.residual_block]

    def forward(
        self, x: Tensor, bank: Bank, layout: Layout, outputs: Tensor | None, selective: bool
    ) -> tuple[Tensor, Routing | None]:
        """With `outputs`, only those tokens go through the feed-forward block, and only they are returned.

        A layer that starts a block starts the sum anew, and its caller adds x to the bank.
        """
        mixer, feed_forward = (self.get_submodule(each.name) for each in (self.spec.mixer, self.spec.feed_forward))
        mixed = mixer(self.input_layernorm(self._input(0, x, bank)), layout, selective)
        mixed = self.attn_sconv(mixed, layout) if self.spec.output_taps else mixed
        x, bank = (mixed, (*bank, x)) if self.starts_block else (x.add(mixed, alpha=self.residual_scale), bank)
        use, replayed = layout.adapter, None if layout.routes is None else layout.routes[:, self.index]
        if outputs is not None:
            x, bank, use = x.index_select(0, outputs), picked(bank, outputs), use.at(outputs)
            replayed = None if replayed is None else replayed[outputs]
        update, routing = feed_forward(self.post_attention_layernorm(self._input(1, x, bank)), use, replayed, selective)
        update = self.mlp_sconv(update, layout) if self.spec.output_taps else update
        return x.add(update, alpha=self.residual_scale), routing

    def _input(self, block: int, x: Tensor, bank: Bank) -> Tensor:
        return self.mixes[block]([*bank, x]) if self.mixes else x


def picked(bank: Bank, rows: Tensor) -> Bank:
    return tuple(entry.index_select(0, rows) for entry in bank)
