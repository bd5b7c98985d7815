"""What turns a prompt into a group's rollouts: plain sampling here, or else an environment or an agent."""

from graftwork.data.encoder import EncodedPrompt
from graftwork.trainers.rollouts.records import Rollout
from graftwork.trainers.rollouts.sampling_loop import Policy


class Player:
    """Its coroutines run on the event loop of rank 0. The calls of `play` for many groups run side by side."""

    name: str | None = None  # the key under `rl.` that names its code, if it has any that can give a reward or fail
    gives_state = False  # whether its rollouts have a `state`

    async def start(self) -> None:
        """Called before the weights load, to find mistakes early."""

    async def close(self) -> None:
        """Called even if `start` has failed."""

    async def play(self, policy: Policy, prompt: EncodedPrompt, seed: int, n: int) -> list[Rollout]:
        samples = await policy.loop.sample(policy.request(prompt.ids, seed, prompt.origin, n))
        return [Rollout(prompt, [sample]) for sample in samples]
