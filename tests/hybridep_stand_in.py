"""Stands in for DeepEP's HybridEPBuffer on gloo. It refuses whatever the real one is documented to hang or abort on."""

from collections import Counter

import torch
import torch.distributed as dist

calls = Counter()


class HybridEPBuffer:
    def __init__(
        self,
        *,
        group,
        hidden_dim,
        max_num_of_tokens_per_rank,
        num_local_experts,
        use_fp8,
        num_sms_dispatch_api,
        num_sms_combine_api,
    ):
        assert group.size() >= 2 and max_num_of_tokens_per_rank % 64 == 0 and not use_fp8
        self.group, self.width = group, hidden_dim
        self.own = slice(group.rank() * num_local_experts, (group.rank() + 1) * num_local_experts)
        calls["buffers"] += 1

    def _all(self, tensor):
        dist.all_gather_object(found := [None] * self.group.size(), tensor.detach().clone(), self.group)
        assert len({each.shape for each in found}) == 1, "every rank needs the same number of tokens"
        return torch.cat(found)

    def _check(self, hidden):
        assert hidden.dtype == torch.bfloat16 and hidden.is_contiguous() and hidden.shape[1] == self.width

    def dispatch_with_permute(
        self,
        *,
        hidden,
        scaling_factor,
        routing_map=None,
        probs=None,
        num_of_experts_per_rank=None,
        handle=None,
        num_permuted_tokens=None,
    ):
        self._check(hidden)
        assert len(hidden) % 4 == 0 and scaling_factor is None
        calls["dispatch" if handle is None else "dispatch again"] += 1
        if handle is None:
            assert routing_map.dtype == torch.bool and probs.dtype == torch.float32
            assert routing_map.shape == probs.shape == (len(hidden), num_of_experts_per_rank * self.group.size())
            handle = self._all(routing_map)
        experts, tokens = handle[:, self.own].T.nonzero().T
        assert routing_map is not None or num_permuted_tokens == len(tokens)
        row_probs = None if probs is None else self._all(probs)[:, self.own][tokens, experts]
        return self._all(hidden)[tokens], row_probs, None, handle[:, self.own].sum(0).int(), handle

    def combine_with_unpermute(self, *, hidden, handle, probs=None):
        self._check(hidden)
        experts, tokens = handle[:, self.own].T.nonzero().T
        sums, table = (
            torch.zeros(len(handle), self.width).index_add_(0, tokens, hidden.float()),
            torch.zeros(handle.shape),
        )
        if probs is not None:
            table[tokens, experts + self.own.start] = probs
        for each in (sums, table):
            dist.all_reduce(each, group=self.group)
        sums, table = (each.chunk(self.group.size())[self.group.rank()] for each in (sums, table))
        return sums.bfloat16(), None if probs is None else table
