"""An RL loop of one's own: REINFORCE with a leave-one-out baseline, which rewards short answers that end."""

import random
import sys

from torch import Tensor

import graftwork

STEPS, PROMPTS, GROUP, LIMIT = 12, 4, 6, 48
QUESTION = "In a few words, what is {}?"  # some answers must end within the limit, or all rewards tie
THINGS = ("a quince", "a glacier", "a violin", "an otter", "a comet", "a ledger", "a kiln", "a harbour", "a fern")


def reward(sample: graftwork.Sample) -> float:
    return (sample.finish == "stop") - len(sample.completion_ids) / LIMIT


def leave_one_out(rewards: list[float]) -> list[float]:
    return [each - (sum(rewards) - each) / (len(rewards) - 1) for each in rewards]


def train_step(engine: graftwork.Engine, prompts: list[str]) -> float:
    groups = engine.sample(prompts, n=GROUP, max_new_tokens=LIMIT)
    samples = [sample for group in groups for sample in group]
    advantages = [each for group in groups for each in leave_one_out([reward(sample) for sample in group])]

    def loss(logprobs: Tensor, weights: Tensor, index: int) -> Tensor:
        return -advantages[index] * logprobs.sum()

    # An example carries its sample's temperature and expert choices, and a group's prompt is computed once.
    engine.forward_backward([sample.example() for sample in samples], loss, normalizer=len(samples))
    engine.optim_step()
    return sum(map(reward, samples)) / len(samples)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", output: str = "runs/short-answers") -> None:
    engine, rng = graftwork.Engine(graftwork.load_settings(model=model, optim={"lr": 5e-4})), random.Random(0)
    for step in range(1, STEPS + 1):
        prompts = [QUESTION.format(thing) for thing in rng.sample(THINGS, PROMPTS)]
        print(f"step {step}: reward {train_step(engine, prompts):.2f}")
    for policy in ("base", "live"):
        answer = engine.stream(QUESTION.format("a lighthouse"), policy=policy, temperature=0, max_new_tokens=LIMIT)
        print(f"{policy}: ", *answer, sep="")
    engine.export(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
