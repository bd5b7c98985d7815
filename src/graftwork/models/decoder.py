"""The decoder that every family configures. Its modules carry their Hugging Face names.

Shapes: T flat tokens, N scored rows, H hidden, V vocabulary.
"""

from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from graftwork.batch.layout import AdapterUse, Layout
from graftwork.batch.targets import Targets, Unpadded
from graftwork.config.settings import Quantize, Recompute
from graftwork.models.layer import Bank, Layer, picked
from graftwork.models.layouts import stage_layers
from graftwork.models.quantization import Role, held_as, worth_keeping
from graftwork.models.spec import DecoderSpec
from graftwork.nn.linear import Linear, Projection, Split, Steering
from graftwork.nn.moe import Routing
from graftwork.nn.norm import RMSNorm
from graftwork.nn.recompute import call
from graftwork.nn.residual import ResidualMix
from graftwork.nn.weighted import Holding, Storage, Weighted, declared
from graftwork.ops.devices import kernels_of
from graftwork.ops.logprobs import frozen_head_logprobs, recomputed_logprobs
from graftwork.ops.runtime import Runtime
from graftwork.parallel.group import ALONE
from graftwork.parallel.mesh import Mesh
from graftwork.parallel.shard import Region, Shard


class Embedding(Weighted):
    """Tensor ranks split the vocabulary, and each gives zeros for the others' tokens."""

    def __init__(self, spec: DecoderSpec, mesh: Mesh) -> None:
        super().__init__()
        self.ranks, self.tokens, self.scale = mesh.tensor, mesh.tensor.share(spec.vocabulary), spec.embedding_scale
        region = Region.whole([spec.vocabulary, spec.hidden]).cut(0, mesh.tensor.rank, mesh.tensor.size)
        self.declare("weight", Shard(region, replicas=mesh.data, stages=mesh.ends if spec.tied else ALONE))
        self.embed_norm = RMSNorm(spec.hidden, spec.norm_eps, mesh) if spec.normalizes_embedding else nn.Identity()
        padding = None if spec.padding_token is None else spec.padding_token % spec.vocabulary
        self.padding_row = self.tokens.index(padding) if padding is not None and padding in self.tokens else None

    def forward(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        rows = (tokens - self.tokens.start).clamp(0, len(self.tokens) - 1)
        found = F.embedding(rows, self.weight, self.padding_row) * (rows == tokens - self.tokens.start)[:, None]
        whole = self.ranks.leave(found.to(torch.promote_types(found.dtype, dtype)))
        return self.embed_norm((whole * self.scale).to(dtype))


class Trunk(nn.Module):
    def __init__(self, spec: DecoderSpec, stage: range, runtime: Runtime, mesh: Mesh) -> None:
        super().__init__()
        if mesh.is_first_stage or (mesh.is_last_stage and spec.tied):
            self.embed_tokens = Embedding(spec, mesh)
        # Keyed by global index, so that a run of layers keeps its names without the others.
        self.layers = nn.ModuleDict({str(i): Layer(i, spec, runtime, mesh) for i in stage})
        if mesh.is_last_stage:
            self.norm = RMSNorm(spec.hidden, spec.norm_eps, mesh, around_one=spec.norms_around_one)
            self.mix = (
                ResidualMix(self, "output_attn", spec.hidden, spec.norm_eps, mesh) if spec.residual_block else None
            )


class Decoder(nn.Module):
    """One rank's share, by default the whole. Built on the meta device: it takes no memory until it is filled."""

    def __init__(self, spec: DecoderSpec, runtime: Runtime, mesh: Mesh | None = None) -> None:
        super().__init__()
        self.spec, self.runtime, self.mesh = spec, runtime, mesh or Mesh()
        self.stage = stage_layers(spec, self.mesh.pipeline.size)[self.mesh.pipeline.rank]
        with torch.device("meta"):
            self.model = Trunk(spec, self.stage, runtime, self.mesh)
            if self.mesh.is_last_stage:
                self.lm_head = Linear(spec.hidden, spec.vocabulary, self.mesh, Split("outputs", self.mesh.tensor))
        if spec.tied and self.mesh.is_last_stage:
            self.lm_head.weight = self.model.embed_tokens.weight
        for module in self.modules():
            if isinstance(module, Weighted):
                module.kernels = kernels_of(runtime)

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
        feed-forward block skips the other tokens, where it can, unless `route_all`.
        """
        route_all = route_all or not self.spec.prunes_last_block
        x = self.model.embed_tokens(inputs, self.runtime.dtype) if self.mesh.is_first_stage else inputs
        bank: Bank = ()
        if x.shape[1] > self.spec.hidden:
            x, *entries = (each.contiguous() for each in x.split(self.spec.hidden, dim=1))
            bank = tuple(entries)
        routings = {}
        for key, layer in self.model.layers.items():
            kept = outputs if int(key) == len(self.spec.layers) - 1 and not route_all else None
            grown = (*bank, x) if layer.starts_block else bank
            x, routing = call(layer, x, bank, layout, kept, recompute == "selective", recompute=recompute == "full")
            bank = grown
            if routing is not None:
                routings[int(key)] = routing
        if not self.mesh.is_last_stage:
            return torch.cat([x, *bank], dim=1) if bank else x, routings
        if outputs is not None:
            x, bank = x.index_select(0, outputs) if route_all else x, picked(bank, outputs)
        x = self.model.norm(self.model.mix([*bank, x]) if self.model.mix else x)
        if targets is None or outputs is None:
            return x, routings
        return self._logprobs(x, targets, layout.adapter.at(outputs)), routings

    def logits(self, hidden: Tensor, temperatures: Tensor, use: AdapterUse) -> Tensor:
        """For sampling: hidden [N, H] and temperatures [N] -> fp32 [N, V]."""
        share = self.lm_head(self._tempered(hidden, temperatures), use)
        whole = self.mesh.tensor.join_columns(share, self.spec.vocabulary)
        return whole[:, : self.spec.vocabulary - self.spec.head_padding].float()

    def compact(self, quantize: Quantize, stored: Callable[[str], Holding | None]) -> None:
        """Sets how a frozen base is held. `stored` gives what a module's weight is in the checkpoint."""
        for path, module in self.named_modules():
            if isinstance(module, Projection | Embedding):
                is_end = path in ("model.embed_tokens", "lm_head")
                role: Role = "end" if is_end else "router" if isinstance(module, Steering) else "projection"
                found = stored(self._named("model.embed_tokens" if is_end and self.spec.tied else path))
                if holding := held_as(quantize, role, worth_keeping(found, self.runtime)):
                    module.hold_as(holding)

    def projections(self) -> dict[str, Projection]:
        return {self._named(path): each for path, each in self.named_modules() if isinstance(each, Projection)}

    def base_parameters(self) -> dict[str, nn.Parameter]:
        """Every weight but the adapters', a tied one under the embedding's name alone."""
        return {self._named(path): each for path, each in self.named_parameters() if ".adapters." not in path}

    def base_shards(self) -> dict[str, Shard]:
        return {self._named(each.name): each.shard for each in declared(self)}

    def base_storages(self) -> dict[str, Storage]:
        return {self._named(each.name): each.storage for each in declared(self)}

    @cached_property
    def tied_names(self) -> tuple[str, ...]:
        """Of the embedding and the head, if they are one weight."""
        return tuple(map(self._named, ("model.embed_tokens.weight", "lm_head.weight"))) if self.spec.tied else ()

    def _named(self, path: str) -> str:
        """With the prefix that the trunk or the head has in this family."""
        root, dot, rest = path.partition(".")
        return (self.spec.trunk_name if root == "model" else self.spec.head_name) + dot + rest

    def _logprobs(self, hidden: Tensor, targets: Targets, use: AdapterUse) -> Tensor:
        head, ranks = self.lm_head, self.mesh.tensor
        hidden = ranks.enter(self._tempered(hidden, targets.temperatures))
        vocabulary, padding = self.spec.vocabulary, self.spec.head_padding
        kept = Unpadded(vocabulary - padding, targets.kept, hidden.device) if padding else targets.kept
        scored = targets.tokens, vocabulary, kept, ranks
        if any(map(head.attached, use.slots)) or (head.weight.requires_grad and torch.is_grad_enabled()):
            return recomputed_logprobs(lambda x, rows: head(x, use.at(rows)), hidden, *scored)
        return frozen_head_logprobs(hidden, head.matrices(hidden.dtype), *scored, head.kernels)

    def _tempered(self, hidden: Tensor, temperatures: Tensor) -> Tensor:
        """The head is linear, so its small input is scaled instead of its logits."""
        return (hidden * (self.spec.logit_scale / temperatures)[:, None]).to(hidden.dtype)
