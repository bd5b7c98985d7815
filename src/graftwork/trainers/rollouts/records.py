"""What a rollout leaves behind, for the reward functions, the trainer and the run's log."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graftwork.data.encoder import EncodedPrompt
from graftwork.engine import Sample


class Transcript(NamedTuple):
    """A sample of an episode, as messages in the form that transformers writes."""

    prompt: list[dict[str, Any]]
    completion: list[dict[str, Any]]  # from the first sampled turn on


@dataclass
class Rollout:
    """One completion, or one episode."""

    prompt: EncodedPrompt  # with what the environment has added
    # Only an agent whose calls do not extend one another has several. An episode that fails early may have none.
    samples: list[Sample] = field(default_factory=list)
    transcripts: list[Transcript] = field(default_factory=list)  # in an episode, one for each sample
    shows_messages: bool = False  # whether reward functions get the last transcript, or else the sample's text
    own_reward: float | None = None  # from the environment or the agent
    state: dict[str, Any] | None = None  # the environment's attributes at the end
    error: str | None = None  # why the episode failed
    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    rewards: dict[str, float] = field(default_factory=dict)  # by their source; empty if it is left out of its group
    weights: dict[str, float] = field(default_factory=dict)  # rl.reward_weights; any other source counts once
    extras: dict[str, Any] = field(default_factory=dict)  # what the reward functions logged about it
    advantage: float | None = None  # the trainer sets this, unless the rollout is not trained on
    teacher_logprobs: list[list[float]] = field(default_factory=list)  # of each sample's sampled tokens

    @property
    def reward(self) -> float | None:
        terms = [self.weights.get(spec, 1) * reward for spec, reward in self.rewards.items()]
        return sum(terms, 0.0) if terms else None

    def describe_rewards(self) -> str:
        notes = {spec: f" at a weight of {weight:g}" for spec, weight in self.weights.items()}
        return " and ".join(f"{spec} returned {value:g}{notes.get(spec, '')}" for spec, value in self.rewards.items())

    @property
    def length(self) -> int:
        """The tokens that the model sampled, without those of an environment."""
        return sum(sum(sample.sampled) for sample in self.samples)

    @property
    def teacher_kl(self) -> float:
        """An estimate of KL(student, teacher) for each token: the mean log-ratio of the tokens that were sampled."""
        drawn = sum(sum(sample.sampled_logprobs) for sample in self.samples)
        return (drawn - sum(map(sum, self.teacher_logprobs))) / self.length

    @property
    def is_truncated(self) -> bool:
        return any(sample.finish == "length" for sample in self.samples)

    @property
    def text(self) -> str:
        return "\n\n".join(sample.text for sample in self.samples)

    @property
    def completion_ids(self) -> list[int]:
        return [token for sample in self.samples for token in sample.completion_ids]

    @property
    def completion(self) -> str | list[dict[str, Any]]:
        """As in TRL, a completion is a list of messages if its prompt is, and a prefill belongs to the prompt."""
        if self.shows_messages:
            return self.transcripts[-1].completion if self.transcripts else [{"role": "assistant", "content": ""}]
        return self.text if isinstance(self.prompt.content, str) else [{"role": "assistant", "content": self.text}]


class RolloutGroup(NamedTuple):
    prompt: EncodedPrompt
    rollouts: list[Rollout]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]
