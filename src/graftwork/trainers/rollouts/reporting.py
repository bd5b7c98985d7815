"""Describes rollouts: as a step's metrics, as lines of rollouts.jsonl, and as samples for the report."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from statistics import fmean
from typing import Any

from graftwork.config.sections.objectives import RlSettings
from graftwork.data.encoder import EncodedPrompt
from graftwork.engine import Sample
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.rewards.values import mean
from graftwork.trainers.rollouts.pipeline import GroupOrigin
from graftwork.trainers.rollouts.records import Rollout, RolloutGroup, Transcript
from graftwork.trainers.user_code.failures import last_line

_REPORTED_SAMPLES = 3  # the report shows this many of a step's best samples, and of its worst
_NO_SAMPLE = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "text": "", "finish": "length"}


def sample_fields(sample: Sample) -> dict[str, Any]:
    return {field: getattr(sample, field) for field in _NO_SAMPLE}


def rollout_metrics(groups: Sequence[RolloutGroup], rl: RlSettings, has_text: bool) -> Metrics:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    samples = [sample for rollout in rollouts for sample in rollout.samples]
    rewards = [reward for group in groups for reward in group.rewards]
    lengths = [sum(sample.sampled) for sample in samples]
    episodes = {
        "episodes": len(rollouts),
        "turns": fmean(rollout.turns for rollout in rollouts),
        "tool_calls": sum(rollout.tool_calls for rollout in rollouts),
        "tool_errors": sum(rollout.tool_errors for rollout in rollouts),
    }
    return {
        **({"reward": mean(rewards), "reward_min": min(rewards), "reward_max": max(rewards)} if rewards else {}),
        "length": sum(lengths) / len(rollouts),
        "entropy": fmean([sample.entropy for sample in samples], lengths) if samples else 0.0,
        "truncated_share": fmean(rollout.is_truncated for rollout in rollouts),
        "empty_share": fmean(_is_empty(rollout, has_text) for rollout in rollouts),
        "repeat_share": max(Counter(tuple(rollout.completion_ids) for rollout in rollouts).values()) / len(rollouts),
        "flat_group_share": 1 - sum(group.is_informative for group in groups) / len(groups),
        "left_out": len(rollouts) - len(rewards),
        "tokens": sum(len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples),
        **(episodes if rl.has_episodes else {}),
    }


def rollout_lines(step: int, groups: Mapping[GroupOrigin, RolloutGroup], rl: RlSettings) -> Iterator[dict[str, Any]]:
    """A line for each sample. An episode that failed before its first turn has one with no tokens."""
    for number, (origin, group) in enumerate(groups.items()):
        for episode, rollout in enumerate(group.rollouts, origin.position * len(group.rollouts)):
            branches = zip_longest(rollout.samples, rollout.transcripts, rollout.teacher_logprobs)
            for sample, transcript, taught in list(branches) or [(None, None, None)]:
                turns = {
                    "episode": episode,
                    "sampled": sample.sampled if sample else [],
                    "messages": transcript.prompt + transcript.completion if transcript else [],
                }
                yield {
                    "step": step,
                    "group": number,
                    **(sample_fields(sample) if sample else _NO_SAMPLE),
                    "reward": rollout.reward,
                    "advantage": rollout.advantage,
                    **({"teacher_logprobs": _spread(taught, sample.sampled)} if sample and taught else {}),
                    **(turns if rl.has_episodes else {}),
                    **({"staleness": step - origin.step} if rl.max_staleness else {}),
                    **({"error": last_line(rollout.error)} if rollout.error else {}),
                    **({"extras": rollout.extras} if rollout.extras else {}),
                }


def best_and_worst(groups: Iterable[RolloutGroup], rl: RlSettings) -> list[dict[str, Any]]:
    """By their reward, or if none has one, by how near they are to the teacher."""
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    ranked = sorted((one for one in rollouts if one.reward is not None), key=lambda one: -(one.reward or 0))
    ranked = ranked or sorted((one for one in rollouts if one.teacher_logprobs), key=lambda one: one.teacher_kl)
    return [
        {"prompt": _prompt_text(rollout.prompt), "text": rollout.text, "reward": rollout.reward}
        | (_shown_messages(rollout.transcripts, rl) if rollout.transcripts else {})
        | ({"teacher_kl": rollout.teacher_kl} if rollout.teacher_logprobs else {})
        for rollout in ranked[:_REPORTED_SAMPLES] + ranked[_REPORTED_SAMPLES:][-_REPORTED_SAMPLES:]
    ]


def _shown_messages(transcripts: Sequence[Transcript], rl: RlSettings) -> dict[str, Any]:
    """An agent writes its own prompt, which in a branch also holds the episode so far. It takes the row's place."""
    prompt, completion = transcripts[-1]
    if not rl.agent:
        return {"messages": completion}
    return {"prompt": "", "messages": prompt + completion, "other_branches": len(transcripts) - 1}


def _spread(values: Iterable[float], sampled: Iterable[bool]) -> list[float]:
    """One value for each token of the completion, with 0 where the model did not write it."""
    remaining = iter(values)
    return [next(remaining) if is_sampled else 0.0 for is_sampled in sampled]


def _is_empty(rollout: Rollout, has_text: bool) -> bool:
    """Without a tokenizer, only a sample that is just its stop token can be told to be empty."""
    return not rollout.text.strip() if has_text else not rollout.is_truncated and len(rollout.completion_ids) == 1


def _prompt_text(prompt: EncodedPrompt) -> str:
    """Of a chat, the report shows the last message. If that is a prefill, it shows the one before it too."""
    if isinstance(prompt.content, str):
        return prompt.content
    count = 2 if prompt.content[-1].get("role") == "assistant" else 1
    return "\n\n".join(str(message.get("content")) for message in prompt.content[-count:])
