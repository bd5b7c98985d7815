"""The decoder that every family configures. Its modules carry their Hugging Face names.

Shapes: T flat tokens, N scored rows, H hidden, V vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse, Layout
from graftwork.batch.targets import Targets
from graftwork.config.settings import Recompute
from graftwork.models.layouts import stage_layers
from graftwork.models.spec import DecoderSpec
from graftwork.nn.linear import Linear, Projection, Split
from graftwork.nn.moe import Routing
from graftwork.nn.norm import RMSNorm
from graftwork.nn.recompute import call
from graftwork.nn.weighted import Weighted
from graftwork.ops.logprobs import frozen_head_logprobs, recomputed_logprobs
from graftwork.ops.runtime import Runtime
from graftwork.parallel.group import ALONE
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Layer(nn.Module):
    def __init__(self, index: int, decoder: DecoderSpec, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        spec = decoder.layers[index]
        self.index, self.spec, self.residual_scale = index, spec, decoder.residual_scale
        self.input_layernorm = RMSNorm(decoder.hidden, decoder.norm_eps, mesh)
        self.add_module(spec.mixer.name, spec.mixer.build(decoder.hidden, index, mesh))
        self.post_attention_layernorm = RMSNorm(decoder.hidden, decoder.norm_eps, mesh)
        self.add_module(spec.feed_forward.name, spec.feed_forward.build(decoder.hidden, runtime, mesh))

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


class Embedding(Weighted):
    """Tensor ranks split the vocabulary, and each gives zeros for the others' tokens."""

    def __init__(self, spec: DecoderSpec, mesh: Mesh) -> None:
        super().__init__()
        self.ranks, self.tokens, self.scale = mesh.tensor, mesh.tensor.share(spec.vocabulary), spec.embedding_scale
        region = Region.whole([spec.vocabulary, spec.hidden]).cut(0, mesh.tensor.rank, mesh.tensor.size)
        self.declare("weight", Shard(region, replicas=mesh.data, stages=mesh.ends if spec.tied else ALONE))
        padding = None if spec.padding_token is None else spec.padding_token % spec.vocabulary
        self.padding_row = self.tokens.index(padding) if padding is not None and padding in self.tokens else None

    def forward(self, tokens: Tensor) -> Tensor:
        rows = (tokens - self.tokens.start).clamp(0, len(self.tokens) - 1)
        found = F.embedding(rows, self.weight, self.padding_row) * (rows == tokens - self.tokens.start)[:, None]
        return self.ranks.leave(found) * self.scale


class Trunk(nn.Module):
    def __init__(self, spec: DecoderSpec, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        if mesh.is_first_stage or (mesh.is_last_stage and spec.tied):
            self.embed_tokens = Embedding(spec, mesh)
        # Keyed by global index, so that a run of layers keeps its names without the others.
        indices = stage_layers(spec, mesh.pipeline.size)[mesh.pipeline.rank]
        self.layers = nn.ModuleDict({str(i): Layer(i, spec, runtime, mesh) for i in indices})
        if mesh.is_last_stage:
            self.norm = RMSNorm(spec.hidden, spec.norm_eps, mesh)


class Decoder(nn.Module):
    """One rank's share, by default the whole. Built on the meta device: it takes no memory until it is filled."""

    def __init__(self, spec: DecoderSpec, runtime: Runtime, mesh: Mesh | None = None) -> None:
        super().__init__()
        self.spec, self.runtime, self.mesh = spec, runtime, mesh or Mesh()
        with torch.device("meta"):
            self.model = Trunk(spec, runtime, self.mesh)
            if self.mesh.is_last_stage:
                self.lm_head = Linear(spec.hidden, spec.vocabulary, self.mesh, Split("outputs", self.mesh.tensor))
        if spec.tied and self.mesh.is_last_stage:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(
        self,
        inputs: Tensor,
        layout: Layout,
        outputs: Tensor | None = None,
        targets: Targets | None = None,
        recompute: Recompute = "none",
        route_all: bool = False,
    ) -> tuple[Tensor, dict[int, Routing]]:
        """From tokens, or the stage before's hidden states, to this stage's, and each MoE layer's routing.

        The last stage gives those of the tokens `outputs` alone, or with `targets` their log-probabilities. Its last
        feed-forward block skips the other tokens, unless `route_all`.
        """
        x = self.model.embed_tokens(inputs).to(self.runtime.dtype) if self.mesh.is_first_stage else inputs
        routings = {}
        for key, layer in self.model.layers.items():
            kept = outputs if int(key) == len(self.spec.layers) - 1 and not route_all else None
            x, routing = call(layer, x, layout, kept, recompute == "selective", recompute=recompute == "full")
            if routing is not None:
                routings[int(key)] = routing
        if not self.mesh.is_last_stage:
            return x, routings
        x = self.model.norm(x.index_select(0, outputs) if route_all and outputs is not None else x)
        if targets is None or outputs is None:
            return x, routings
        return self._logprobs(x, targets, layout.adapter.at(outputs)), routings

    def logits(self, hidden: Tensor, temperatures: Tensor, use: AdapterUse) -> Tensor:
        """For sampling: hidden [N, H] and temperatures [N] -> fp32 [N, V]."""
        share = self.lm_head(self._tempered(hidden, temperatures), use)
        return self.mesh.tensor.join_columns(share, self.spec.vocabulary).float()

    def projections(self) -> dict[str, Projection]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Projection)}

    def base_parameters(self) -> dict[str, nn.Parameter]:
        """Every weight but the adapters', a tied one under the embedding's name alone."""
        return {name: parameter for name, parameter in self.named_parameters() if ".adapters." not in name}

    def base_shards(self) -> dict[str, Shard]:
        modules = {path: module for path, module in self.named_modules() if isinstance(module, Weighted)}
        return {f"{path}.{name}": shard for path, module in modules.items() for name, shard in module.shards.items()}

    def _logprobs(self, hidden: Tensor, targets: Targets, use: AdapterUse) -> Tensor:
        head, ranks = self.lm_head, self.mesh.tensor
        hidden = ranks.enter(self._tempered(hidden, targets.temperatures))
        scored = targets.tokens, self.spec.vocabulary, targets.kept, ranks
        if head.attached(use.slot) or (head.weight.requires_grad and torch.is_grad_enabled()):
            return recomputed_logprobs(lambda x, rows: head(x, use.at(rows)), hidden, *scored)
        return frozen_head_logprobs(hidden, head.weight.to(hidden.dtype), *scored)

    def _tempered(self, hidden: Tensor, temperatures: Tensor) -> Tensor:
        """The head is linear, so its small input is scaled instead of its logits."""
        return (hidden * (self.spec.logit_scale / temperatures)[:, None]).to(hidden.dtype)
