"""The decoder that every family configures. Its modules carry their Hugging Face names.

Shapes: T flat tokens, N scored rows, H hidden, V vocabulary.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse, Layout
from graftwork.batch.targets import Targets
from graftwork.config.settings import Recompute
from graftwork.nn.adapter import Adapter, LowRank, Site
from graftwork.nn.attention import AttentionSpec
from graftwork.nn.linear import Linear, Projection
from graftwork.nn.mlp import MlpSpec
from graftwork.nn.moe import MoeSpec, Routing
from graftwork.nn.norm import RMSNorm
from graftwork.nn.recompute import call
from graftwork.ops.logprobs import frozen_head_logprobs, recomputed_logprobs
from graftwork.ops.runtime import Runtime

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True)
class LayerSpec:
    mixer: AttentionSpec
    feed_forward: MlpSpec | MoeSpec


@dataclass(frozen=True)
class DecoderSpec:
    vocabulary: int
    hidden: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied: bool
    padding_token: int | None  # its embedding gets no gradient as an input
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def moe(self) -> MoeSpec | None:
        return next((layer.feed_forward for layer in self.layers if isinstance(layer.feed_forward, MoeSpec)), None)


class Layer(nn.Module):
    def __init__(self, index: int, decoder: DecoderSpec, runtime: Runtime) -> None:
        super().__init__()
        spec = decoder.layers[index]
        self.index, self.spec, self.residual_scale = index, spec, decoder.residual_scale
        self.input_layernorm = RMSNorm(decoder.hidden, decoder.norm_eps)
        self.add_module(spec.mixer.name, spec.mixer.build(decoder.hidden, index))
        self.post_attention_layernorm = RMSNorm(decoder.hidden, decoder.norm_eps)
        self.add_module(spec.feed_forward.name, spec.feed_forward.build(decoder.hidden, runtime))

    def forward(
        self, x: Tensor, layout: Layout, outputs: Tensor | None, selective: bool
    ) -> tuple[Tensor, Routing | None]:
        """With `outputs`, only those tokens go through the feed-forward block, and only they are returned."""
        mixed = self.get_submodule(self.spec.mixer.name)(self.input_layernorm(x), layout)
        x, use = x.add(mixed, alpha=self.residual_scale), layout.adapter
        replayed = None if layout.routes is None else layout.routes[:, self.index]
        if outputs is not None:
            x, use = x.index_select(0, outputs), use.at(outputs)
            replayed = None if replayed is None else replayed[outputs]
        feed_forward = self.get_submodule(self.spec.feed_forward.name)
        update, routing = feed_forward(self.post_attention_layernorm(x), use, replayed, selective)
        return x.add(update, alpha=self.residual_scale), routing


class Embedding(nn.Module):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(spec.vocabulary, spec.hidden))
        self.padding_token, self.scale = spec.padding_token, spec.embedding_scale

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight, self.padding_token) * self.scale


class Trunk(nn.Module):
    def __init__(self, spec: DecoderSpec, runtime: Runtime) -> None:
        super().__init__()
        self.embed_tokens = Embedding(spec)
        # Keyed by global index, so that a run of layers keeps its names without the others.
        self.layers = nn.ModuleDict({str(i): Layer(i, spec, runtime) for i in range(len(spec.layers))})
        self.norm = RMSNorm(spec.hidden, spec.norm_eps)


class Decoder(nn.Module):
    """Built on the meta device: it takes no memory until `checkpoint.base` fills it."""

    def __init__(self, spec: DecoderSpec, runtime: Runtime) -> None:
        super().__init__()
        self.spec, self.runtime = spec, runtime
        with torch.device("meta"):
            self.model = Trunk(spec, runtime)
            self.lm_head = Linear(spec.hidden, spec.vocabulary)
        if spec.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(
        self, tokens: Tensor, layout: Layout, outputs: Tensor | None = None, recompute: Recompute = "none"
    ) -> tuple[Tensor, dict[int, Routing]]:
        """Final hidden states of the tokens `outputs` (of all without it), and each MoE layer's routing."""
        x = self.model.embed_tokens(tokens).to(self.runtime.dtype)
        routings = {}
        for key, layer in self.model.layers.items():
            kept = outputs if int(key) == len(self.spec.layers) - 1 else None
            x, routing = call(layer, x, layout, kept, recompute == "selective", recompute=recompute == "full")
            if routing is not None:
                routings[int(key)] = routing
        return self.model.norm(x), routings

    def logits(self, hidden: Tensor, temperatures: Tensor, use: AdapterUse) -> Tensor:
        """hidden [N, H] and temperatures [N] -> fp32 [N, V]."""
        return self.lm_head(self._tempered(hidden, temperatures), use).float()

    def logprobs(self, hidden: Tensor, targets: Targets, use: AdapterUse) -> Tensor:
        """hidden [N, H] -> fp32 [N]."""
        head, hidden = self.lm_head, self._tempered(hidden, targets.temperatures)
        if head.attached(use.slot) or (head.weight.requires_grad and torch.is_grad_enabled()):
            return recomputed_logprobs(
                lambda x, rows: head(x, use.at(rows)), hidden, targets.tokens, self.spec.vocabulary, targets.kept
            )
        return frozen_head_logprobs(hidden, head.weight.to(hidden.dtype), targets.tokens, targets.kept)

    def _tempered(self, hidden: Tensor, temperatures: Tensor) -> Tensor:
        """The head is linear, so its small input is scaled instead of its logits."""
        return (hidden * (self.spec.logit_scale / temperatures)[:, None]).to(hidden.dtype)

    def projections(self) -> dict[str, Projection]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Projection)}

    def base_parameters(self) -> dict[str, nn.Parameter]:
        """Every weight but the adapters', a tied one under the embedding's name alone."""
        return {name: parameter for name, parameter in self.named_parameters() if ".adapters." not in name}

    def attach(self, slot: str, adapter: Adapter, dropout: float = 0.0) -> None:
        projections = self.projections()
        for site, factors in adapter.items():
            projections[site.projection].attach(slot, site.part, LowRank(site, factors, dropout, self.runtime.device))

    def adapter(self, slot: str) -> Adapter:
        """The slot's live parameters, not copies."""
        return {
            Site(name, part): low_rank.factors
            for name, projection in self.projections().items()
            for part, low_rank in projection.attached(slot).items()
        }
