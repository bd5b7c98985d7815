"""One forward pass of the sampler: chunks of prompts and one token of each running sample, together."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from graftwork.batch.layout import AdapterUse, CacheUse, DecodeBlock, Layout, Prefill, Segment
from graftwork.models.decoder import Decoder
from graftwork.rollout.cache import PagedCache, Slots
from graftwork.rollout.draw import Drawn, draw_tokens
from graftwork.rollout.graphs import DecodeGraphs, can_replay
from graftwork.rollout.requests import Generation, Request

_BLOCK_SLOTS = 2**15  # padded slots that one decode block reads: it bounds a layer's temporary copies


class Runner:
    def __init__(self, decoder: Decoder, slot: str | None, cache: PagedCache) -> None:
        self._decoder, self._use, self._cache = decoder, AdapterUse(slot), cache
        self._graphs = DecodeGraphs(decoder, self._use, cache) if can_replay(decoder) else None

    @property
    def replays(self) -> bool:
        return self._graphs is not None and self._graphs.is_usable

    def forward(self, chunks: Sequence[tuple[Request, int]], decoding: Sequence[Generation]) -> Tensor:
        """Hidden states of each chunk's last token, then of each sample's. A group's samples must be neighbours.

        A chunk is a request and how many more of its prompt's tokens to compute.
        """
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        outputs, prefills = [], []
        for request, length in chunks:
            start, end = request.computed, request.computed + length
            tokens += request.prompt[start:end]
            positions += range(start, end)
            slots += request.slots[start:end].tolist()
            outputs.append(len(tokens) - 1)
            prefills.append(Prefill(length, self._tensor(request.slots[:end])))
        for each in decoding:
            outputs.append(len(tokens))
            tokens.append(each.tokens[-1])
            positions.append(len(each.request.prompt) + len(each.tokens) - 1)
            slots.append(each.slots[len(each.tokens) - 1])

        if self._graphs and self.replays and not chunks:
            hidden, *choices = self._graphs.decode(decoding)
        else:
            blocks = tuple(self._block(groups) for groups in _blocks(decoding))
            carried = [request.carried for request, _ in chunks] + [each.carried for each in decoding]
            cache = CacheUse(self._cache.layers, self._tensor(slots), tuple(prefills), blocks, carried)
            layout = Layout(self._tensor(positions), cache, self._use)
            hidden, routings = self._decoder(self._tensor(tokens), layout, self._tensor(outputs))
            choices = [each.choices for each in routings.values()]
        self._note_routes(np.array(slots), outputs, choices)
        return hidden

    def idle(self) -> None:
        """A pass over one token, during which this rank's experts serve the other replicas."""
        self._decoder(self._tensor([0]), Layout(self._tensor([0]), (Segment(1, None),), self._use))

    def draw(self, generations: Sequence[Generation], hidden: Tensor) -> list[Drawn]:
        temperatures = [each.request.sampling.temperature or 1.0 for each in generations]
        logits = self._decoder.logits(hidden, torch.tensor(temperatures, device=hidden.device), self._use)
        drawn: list[Drawn] = []
        for sampling, run in groupby(generations, lambda each: each.request.sampling):
            keys, counters = torch.tensor([(each.key, len(each.tokens)) for each in run]).T
            drawn += draw_tokens(logits[len(drawn) : len(drawn) + len(keys)], sampling, keys, counters)
        return drawn

    def _note_routes(self, slots: Slots, outputs: list[int], choices: list[Tensor]) -> None:
        if (routes := self._cache.routes) is None:
            return
        routes[slots] = -1
        on_host = torch.cat(choices).cpu().split([len(each) for each in choices])
        for layer, chosen in zip(self._decoder.spec.routed_layers, on_host, strict=True):
            # The last layer routes the outputs alone.
            routes[slots if len(chosen) == len(slots) else slots[outputs], layer] = chosen.numpy()

    def _block(self, groups: list[list[Generation]]) -> DecodeBlock:
        samples = [each for group in groups for each in group]
        prompt_lengths = np.array([len(each.request.prompt) for each in samples])[:, None]
        own_lengths = np.array([len(each.tokens) for each in samples])[:, None]
        prompt_slots = np.zeros((len(groups), prompt_lengths.max()), np.int64)
        own_slots = np.zeros((len(samples), own_lengths.max()), np.int64)
        for row, group in zip(prompt_slots, groups, strict=True):
            row[: len(group[0].request.slots)] = group[0].request.slots
        for row, each in zip(own_slots, samples, strict=True):
            row[: len(each.tokens)] = each.slots[: len(each.tokens)]

        to_prompt_end = prompt_lengths - 1 - np.arange(prompt_slots.shape[1])
        to_prompt = np.where(to_prompt_end < 0, -1, to_prompt_end + own_lengths)
        distances = np.concatenate([to_prompt, own_lengths - 1 - np.arange(own_slots.shape[1])], axis=1)
        width = max(map(len, groups))
        cells = [row * width + column for row, group in enumerate(groups) for column in range(len(group))]
        grid = np.zeros(len(groups) * width, np.int64)
        grid[cells] = np.arange(len(samples))
        return DecodeBlock(*map(self._tensor, [prompt_slots, own_slots, distances, grid, np.array(cells)]))

    def _tensor(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int64)).to(self._decoder.runtime.device)


def _blocks(decoding: Sequence[Generation]) -> Iterator[list[list[Generation]]]:
    """Runs of groups, each cut where padding to its longest would read too many slots."""
    block: list[list[Generation]] = []
    samples = longest_prompt = longest_own = 0
    for request, run in groupby(decoding, lambda each: each.request):
        group = list(run)
        prompt, own = len(request.prompt), max(len(each.tokens) for each in group)
        padded = (len(block) + 1) * max(longest_prompt, prompt) + (samples + len(group)) * max(longest_own, own)
        if block and padded > _BLOCK_SLOTS:
            yield block
            block, samples, longest_prompt, longest_own = [], 0, 0, 0
        block.append(group)
        samples, longest_prompt, longest_own = samples + len(group), max(longest_prompt, prompt), max(longest_own, own)
    if block:
        yield block
