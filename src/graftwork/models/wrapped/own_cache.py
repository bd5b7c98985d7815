"""Sampling from a wrapped model that cannot use the paged KV cache, on the cache that transformers gives it.

Sequences that were prefilled together form a cohort: one batch, on one cache, until the last of them ends. A sequence's
recurrent state is its cohort and its row there.

Shapes: B sequences, L tokens, H hidden size.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graftwork.batch.forward_batch import KVCacheMetadata, LoraContext, RecurrentState
from graftwork.models.wrapped.spec import OwnCacheUse

RunBackbone = Callable[..., Any]  # (adapter, tokens [B, L], the model's keywords) -> the backbone's output


@dataclass(eq=False)
class Cohort:
    adapter: str | None
    tokens: Tensor  # [B, L], padded on the left
    mask: Tensor  # [B, L], 0 at padding
    cache: dict[str, Any] = field(default_factory=dict)  # under the keyword by which the model takes it
    holds_prompts: bool = True  # more samples may yet start from it, so it must not change

    def continued(self, rows: list[int], tokens: Tensor) -> "Cohort":
        """These rows, which may repeat, each with one more token. The cache does not have that token yet."""
        cache = self.cache
        if self.holds_prompts:  # `deepcopy` alone would copy all the storage behind each view
            cache = deepcopy(cache, {id(tensor): tensor.clone() for tensor in cache_tensors(cache)})
        indices = torch.tensor(rows).to(tokens.device, non_blocking=True)
        if rows != list(range(len(self.tokens))):
            for own in cache.values():
                own.reorder_cache(indices)
        tokens, mask = torch.cat([self.tokens[indices], tokens[:, None]], 1), F.pad(self.mask[indices], (0, 1), value=1)
        return replace(self, tokens=tokens, mask=mask, cache=cache, holds_prompts=False)


class OwnCacheRunner:
    def __init__(self, run_backbone: RunBackbone, use: OwnCacheUse) -> None:
        self._run_backbone, self._use = run_backbone, use

    def advance(self, tokens: Tensor, metadata: KVCacheMetadata, lora: LoraContext) -> Tensor:
        """Run whole prompts, and one token of each decoded sequence. Return the hidden state of every token."""
        lengths, states = [prefill.length for prefill in metadata.prefills], list[Any](metadata.recurrent_states)
        *prompts, decoded = tokens.split([*lengths, len(states) - len(lengths)])
        arriving: dict[tuple[str | None, Hashable], list[int]] = defaultdict(list)
        for index, start in zip(range(len(prompts)), accumulate(lengths, initial=0), strict=False):
            arriving[_cohort_key(self._use, lora.for_row(start).adapter, lengths[index])].append(index)
        running: dict[Cohort, list[int]] = defaultdict(list)
        for index in range(len(prompts), len(states)):
            running[states[index][Cohort][0]].append(index)

        hidden: dict[int, Tensor] = {}

        def record(members: list[int], cohort: Cohort, outputs: Sequence[Tensor]) -> None:
            for row, index in enumerate(members):
                states[index][Cohort], hidden[index] = (cohort, row), outputs[row]

        for (adapter, _), members in arriving.items():
            record(members, *self.prefill(adapter, [prompts[index] for index in members]))
        for cohort, members in running.items():
            latest = torch.stack([decoded[index - len(prompts)] for index in members])
            record(members, *self.decode(cohort, [states[index][Cohort][1] for index in members], latest))
        return torch.cat([hidden[index] for index in range(len(states))])

    def prefill(self, adapter: str | None, prompts: Sequence[Tensor]) -> tuple[Cohort, list[Tensor]]:
        longest = max(map(len, prompts))
        tokens = torch.stack([F.pad(prompt, (longest - len(prompt), 0)) for prompt in prompts])
        mask = torch.stack([F.pad(torch.ones_like(prompt), (longest - len(prompt), 0)) for prompt in prompts])
        cohort = Cohort(adapter, tokens, mask)
        hidden = self._run(cohort, longest)
        return cohort, [row[longest - len(prompt) :] for row, prompt in zip(hidden, prompts, strict=True)]

    def decode(self, cohort: Cohort, rows: list[int], tokens: Tensor) -> tuple[Cohort, list[Tensor]]:
        cohort = cohort.continued(rows, tokens)
        return cohort, list(self._run(cohort, 1))

    def _run(self, cohort: Cohort, count: int) -> Tensor:
        """The hidden states [B, count, H] of the cohort's last tokens, which are added to its cache."""
        if self._use == "uncached":
            return self._run_backbone(cohort.adapter, cohort.tokens, use_cache=False)[0][:, -count:]
        arguments = cohort.cache | {"use_cache": True}
        if self._use == "batched":
            # Without keys, a cache has left the padding behind, and its model takes no mask longer than the input.
            has_keys = any(hasattr(layer, "keys") for cache in cohort.cache.values() for layer in cache.layers)
            arguments["attention_mask"] = cohort.mask if has_keys or not cohort.cache else None
            arguments["position_ids"] = (cohort.mask.cumsum(1)[:, -count:] - 1).clamp(min=0)
        output = self._run_backbone(cohort.adapter, cohort.tokens[:, -count:], **arguments)
        cohort.cache = {name: value for name, value in output.items() if hasattr(value, "reorder_cache")}
        return output[0]


def count_runs(use: OwnCacheUse, prompts: Iterable[tuple[str | None, int]], states: Iterable[RecurrentState]) -> int:
    """How often `advance` runs the model, for prompts of these adapters and lengths and for these decoded sequences."""
    return len({_cohort_key(use, *prompt) for prompt in prompts}) + len({state[Cohort][0] for state in states})


def _cohort_key(use: OwnCacheUse, adapter: str | None, length: int) -> tuple[str | None, Hashable]:
    return adapter, None if use == "batched" else length


def cache_tensors(cache: object) -> list[Tensor]:
    """All tensors in a cache, whatever its class."""
    pending, seen = [cache], dict[int, object]()
    while pending:
        if id(part := pending.pop()) not in seen and not isinstance(part, type):
            seen[id(part)] = part
            members = part if isinstance(part, Mapping) else getattr(part, "__dict__", {})
            pending += part if isinstance(part, list | tuple) else members.values()
    return [part for part in seen.values() if isinstance(part, Tensor)]
