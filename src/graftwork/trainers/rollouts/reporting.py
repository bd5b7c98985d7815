"""Describes rollouts: as a step's metrics, as lines of rollouts.jsonl, and as samples for the report.

Each rank describes a stretch of the groups, and the ranks exchange the numbers. So every rank makes each call.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graftwork.config.sections.objectives import RlSettings
from graftwork.data.encoder import EncodedPrompt
from graftwork.distributed.parallel_state import get_world_group
from graftwork.distributed.shared_work import gather_table
from graftwork.engine import Sample
from graftwork.trainers.callbacks import Metrics
from graftwork.trainers.rewards.values import mean
from graftwork.trainers.rollouts.pipeline import GroupOrigin
from graftwork.trainers.rollouts.records import Rollout, RolloutGroup, Transcript
from graftwork.trainers.user_code.failures import last_line

_REPORTED_SAMPLES = 3  # the report shows this many of a step's best samples, and of its worst
_NO_SAMPLE = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "text": "", "finish": "length"}
_FLOATS = "reward", "summed_entropy"  # the reward is NaN where there is none
_COUNTS = "samples", "length", "tokens", "is_truncated", "is_empty", "turns", "tool_calls", "tool_errors"
_SUMMARY = np.dtype([*((name, "f8") for name in _FLOATS), ("digest", "i8"), *((name, "i4") for name in _COUNTS)])

Summaries = NDArray[np.void]  # [groups, rollouts of a group], with the fields above


def sample_fields(sample: Sample) -> dict[str, Any]:
    return {field: getattr(sample, field) for field in _NO_SAMPLE}


def summarize_groups(groups: Sequence[RolloutGroup], has_text: bool) -> Summaries:
    def summary(rollout: Rollout) -> tuple[float, ...]:
        samples, reward = rollout.samples, rollout.reward
        lengths = [sample.sampled.count(True) for sample in samples]
        return (
            np.nan if reward is None else reward,
            sum(sample.entropy * length for sample, length in zip(samples, lengths, strict=True)),
            hash(tuple(rollout.completion_ids)),  # that of integers is the same in every process
            len(samples),
            sum(lengths),
            sum(len(sample.prompt_ids) + len(sample.completion_ids) for sample in samples),
            rollout.is_truncated,
            _is_empty(rollout, has_text),
            rollout.turns,
            rollout.tool_calls,
            rollout.tool_errors,
        )

    def describe(stretch: range) -> Summaries:
        return np.array([summary(rollout) for index in stretch for rollout in groups[index].rollouts], _SUMMARY)

    return gather_table(get_world_group(), len(groups), describe).reshape(len(groups), -1)


def is_informative(summaries: Summaries) -> NDArray[np.bool_]:
    """For each group: if all of its rewards are equal, there is nothing to compare."""
    return np.fmax.reduce(summaries["reward"], 1) > np.fmin.reduce(summaries["reward"], 1)


def rollout_metrics(summaries: Summaries, rl: RlSettings) -> Metrics:
    rewards, count = summaries["reward"][~np.isnan(summaries["reward"])].tolist(), summaries.size
    totals = {name: int(summaries[name].sum()) for name in _COUNTS}
    episodes = {
        "episodes": count,
        "turns": totals["turns"] / count,
        "tool_calls": totals["tool_calls"],
        "tool_errors": totals["tool_errors"],
    }
    return {
        **({"reward": mean(rewards), "reward_min": min(rewards), "reward_max": max(rewards)} if rewards else {}),
        "length": totals["length"] / count,
        "entropy": float(summaries["summed_entropy"].sum()) / max(totals["length"], 1),
        "truncated_share": totals["is_truncated"] / count,
        "empty_share": totals["is_empty"] / count,
        "repeat_share": int(np.unique(summaries["digest"], return_counts=True)[1].max()) / count,
        "flat_group_share": 1 - float(is_informative(summaries).mean()),
        "left_out": count - len(rewards),
        "tokens": totals["tokens"],
        **(episodes if rl.has_episodes else {}),
    }


def rollout_lines(
    step: int, origins: Sequence[GroupOrigin], groups: Sequence[RolloutGroup], stretch: range, rl: RlSettings
) -> Iterator[dict[str, Any]]:
    """A line for each sample of a stretch of the groups. An episode that failed before its first turn has one too."""
    for number in stretch:
        origin, group = origins[number], groups[number]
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


def best_and_worst(groups: Sequence[RolloutGroup], summaries: Summaries, rl: RlSettings) -> list[dict[str, Any]]:
    """By their reward, or if none has one, by how near they are to the teacher."""
    rewards = summaries["reward"].ravel()
    places = np.argsort(-rewards, kind="stable")[: np.count_nonzero(~np.isnan(rewards))]  # NaN is sorted last
    places = np.append(places[:_REPORTED_SAMPLES], places[_REPORTED_SAMPLES:][-_REPORTED_SAMPLES:])
    ranked = [
        groups[group].rollouts[place] for group, place in zip(*np.divmod(places, summaries.shape[1]), strict=True)
    ]
    taught = (rollout for group in groups for rollout in group.rollouts if rollout.teacher_logprobs)
    ranked = ranked or sorted(taught, key=lambda rollout: rollout.teacher_kl)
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
