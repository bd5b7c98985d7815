"""Turns prompts into requests, spreads their samples over the data replicas, and keeps the caches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graftwork.batch.noise import key_of
from graftwork.config.parse import updated
from graftwork.data.encoder import RowEncoder
from graftwork.data.readers import Row
from graftwork.engine.blueprint import Blueprint
from graftwork.engine.policies import Policy
from graftwork.errors import UserError
from graftwork.rollout.requests import Generation, Request
from graftwork.rollout.sample import Sample
from graftwork.rollout.scheduler import Scheduler
from graftwork.rollout.text import TextRules

# Token ids, a text, or a row of any shape that holds a prompt.
PromptLike = Sequence[int] | str | Mapping[str, Any]


@dataclass
class Sampler:
    blueprint: Blueprint
    encoder: RowEncoder
    schedulers: dict[Policy, Scheduler]  # those whose caches are kept

    def requests(
        self, prompts: Sequence[PromptLike], overrides: Mapping[str, Any], version: object, keep_cache: bool
    ) -> list[Request]:
        blueprint, encoder = self.blueprint, self.encoder
        sampling = updated(blueprint.settings, {f"sampling.{key}": value for key, value in overrides.items()}).sampling
        for key in overrides.keys() & {"max_batch", "cache_gib"}:
            raise UserError(f"sampling.{key} is fixed for an engine. Give it to load_settings.")
        rules, requests = TextRules(encoder.optional_tokenizer, encoder.stop_ids, sampling.stop), []
        for index, prompt in enumerate(prompts):
            ids = encoder.encode_prompt(_prompt_row(prompt, f"Prompt {index}"), named=isinstance(prompt, Mapping)).ids
            limit = blueprint.completion_limit(len(ids), sampling.max_new_tokens, f"Prompt {index}")
            requests.append(Request(ids, sampling, rules, limit, version, keep_cache, blueprint.trainable))
        return requests

    def sample(self, policy: Policy, requests: Sequence[Request], seeds: Sequence[int]) -> list[list[Sample]]:
        """Each replica takes a run of the samples, so that few groups are split. Every rank gets them all."""
        mesh, n = policy.model.decoder.mesh, (requests[0].sampling.n or 1) if requests else 1
        # Out of the dictionary while it runs, so that an error leaves no half-done samples there.
        scheduler = self.schedulers.pop(policy, None) or self._scheduler(policy)
        share, generations = mesh.data.share(len(requests) * n), dict[tuple[int, int], Generation]()
        for index, (request, seed) in enumerate(zip(requests, seeds, strict=True)):
            if places := [place for place in range(n) if index * n + place in share]:
                submitted = scheduler.submit(
                    replace(request, slot=policy.slot), [key_of(seed, place) for place in places]
                )
                generations |= {(index, place): each for place, each in zip(places, submitted, strict=True)}
        with policy.model.gathered():
            mesh.world.each(lambda: sum(1 for _ in scheduler.run()))
        if any(request.keep_cache for request in requests):
            self.schedulers[policy] = scheduler
        samples = mesh.merged({key: each.sample for key, each in generations.items() if each.sample})
        return [[samples[index, place] for place in range(n)] for index in range(len(requests))]

    def stream(self, policy: Policy, request: Request, seed: int) -> Iterator[str]:
        """What each step adds to the text, which may be nothing. Every replica draws the same sample."""
        scheduler, shown = self._scheduler(policy), 0
        (generation,) = scheduler.submit(replace(request, slot=policy.slot), [key_of(seed, 0)])
        with policy.model.gathered():
            for _ in scheduler.run():
                sample, tokens = generation.sample, generation.tokens
                text = sample.text if sample else request.rules.settled_text(tokens) if tokens else ""
                yield text[shown:]
                shown = max(shown, len(text))

    def _scheduler(self, policy: Policy) -> Scheduler:
        settings, chunk = self.blueprint.settings, self.blueprint.micro_batch_tokens
        return Scheduler(policy.model.decoder, settings.sampling, chunk, settings.rl.routing_replay)


def _prompt_row(prompt: PromptLike, origin: str) -> Row:
    if isinstance(prompt, Mapping):
        return Row(dict(prompt), origin)
    entries = prompt if isinstance(prompt, str) else prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
    is_ids = not isinstance(entries, str) and not any(isinstance(entry, Mapping) for entry in entries)
    return Row({"input_ids" if is_ids else "prompt": entries}, origin)
