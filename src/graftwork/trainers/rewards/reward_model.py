"""The trainer's side of a reward model: its worker process on each data rank, and what it is given to read."""

import logging
from collections.abc import Sequence

import torch

from graftwork.config.sections.objectives import RlSettings
from graftwork.distributed import parallel_state
from graftwork.engine import RewardModelSource
from graftwork.trainers.rewards.classifier import ClassifierHost, Messages
from graftwork.trainers.rollouts.records import Rollout
from graftwork.trainers.user_code.pool import ByRank, WorkerPool
from graftwork.trainers.user_code.rank_workers import Worker
from graftwork.trainers.user_code.ranks import WorkerRanks

log = logging.getLogger(__name__)


class RewardModel:
    """Downloads the weights. Every rank must make it, on the main thread, whose current device the worker shares."""

    def __init__(self, source: RewardModelSource, rl: RlSettings, ranks: WorkerRanks | None) -> None:
        world = parallel_state.get_untimed_group()
        self._source, self._has_warned = source, False
        source = source.downloaded(rl.spread)
        device = torch.device(source.device_type)
        if device.type != "cpu":
            device = torch.device(device.type, torch.get_device_module(device).current_device())
        setups = world.all_gather_object((source, device, torch.get_num_threads()))
        setup = (ByRank(enumerate(values)) for values in zip(*setups, strict=True))
        shared = rl.model_copy(update={"isolate": False})  # so that a rank has one copy of the weights
        what = f"rl.reward={source.spec}"
        self.pool = WorkerPool(what, shared, ClassifierHost, *setup, ranks=ranks, is_portable=True)

    async def rewards(self, worker: Worker, rollouts: Sequence[Rollout]) -> list[float | None]:
        origins = [rollout.prompt.origin for rollout in rollouts]
        values: list[float | None]
        values, has_truncated = await worker.call("rewards", list(map(_as_read, rollouts)), origins)
        if has_truncated and not self._has_warned:
            self._has_warned = True
            log.warning(
                "rl.reward=%s reads at most %s tokens, and a sample for %s is longer. It judges such samples by their "
                "ends alone.",
                self._source.spec,
                f"{self._source.context:,}",
                origins[0],
            )
        return values


def _as_read(rollout: Rollout) -> str | tuple[Messages, Messages]:
    """A chat if the policy saw one, and otherwise the text that it continued, with its continuation."""
    content, is_chat = rollout.prompt.content, rollout.prompt.uses_chat_template
    if rollout.transcripts and (is_chat or rollout.shows_messages):
        prompt, completion = rollout.transcripts[-1]
    elif isinstance(content, str) and not is_chat:
        return content + rollout.text
    else:
        prompt = [{"role": "user", "content": content}] if isinstance(content, str) else content
        completion = [{"role": "assistant", "content": rollout.text}]
    if prompt and completion and prompt[-1].get("role") == "assistant":  # a prefill, which the first turn continues
        whole = (prompt[-1].get("content") or "") + (completion[0].get("content") or "")
        return prompt[:-1], [prompt[-1] | completion[0] | {"content": whole}, *completion[1:]]
    return prompt, completion
