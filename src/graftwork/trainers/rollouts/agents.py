"""Plays episodes with an agent: the user's function, which calls the policy through any OpenAI client."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from importlib.util import find_spec
from typing import TYPE_CHECKING

from graftwork.config.settings import Settings
from graftwork.data.encoder import EncodedPrompt
from graftwork.errors import UserError
from graftwork.rng import derive_key
from graftwork.trainers.rollouts.agent_relay import AgentRelay
from graftwork.trainers.rollouts.call_tree import join_line
from graftwork.trainers.rollouts.player import Player
from graftwork.trainers.rollouts.records import Rollout
from graftwork.trainers.rollouts.sampling_loop import Policy
from graftwork.trainers.user_code.agent import AgentHost
from graftwork.trainers.user_code.pool import ByRank, WorkerPool
from graftwork.trainers.user_code.process import CallError
from graftwork.trainers.user_code.ranks import WorkerRanks
from graftwork.trainers.user_code.tasks import gather_or_cancel

if TYPE_CHECKING:
    from graftwork.trainers.rollouts.agent_calls import AgentEpisode
    from graftwork.trainers.rollouts.agent_endpoint import AgentEndpoint

log = logging.getLogger(__name__)

_NO_CALL = (
    "It returned without a reply from the policy, so there is nothing to train. Check that its client uses base_url "
    "and api_key, and that it does not hide the client's errors."
)


class AgentPlayer(Player):
    """The modules that need the `serve` extra are imported only once it has started."""

    name = "agent"

    def __init__(self, settings: Settings, now: datetime, columns: Sequence[str], ranks: WorkerRanks) -> None:
        self._rl, self._now, self._columns, self._ranks = settings.rl, now, columns, ranks
        self._relay = AgentRelay(ranks.links)
        self._ports: dict[int, int] = {}  # at which each rank's agents reach the endpoint
        self._endpoint: AgentEndpoint | None = None
        self._pool: WorkerPool | None = None
        self._warned: set[str] = set()

    async def start(self) -> None:
        if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(name)]:
            raise UserError(f"rl.agent needs {missing[0]}. Install graftwork with its `serve` extra.")
        from graftwork.trainers.rollouts.agent_endpoint import AgentEndpoint

        self._endpoint = AgentEndpoint(self._now)
        self._ports = await self._relay.start(self._endpoint.port, self._ranks.ranks)
        outside = ByRank({rank: self._endpoint.outside_episodes(port) for rank, port in self._ports.items()})
        setup = AgentHost, self._rl.agent, self._columns, outside
        self._pool = WorkerPool(f"rl.agent={self._rl.agent}", self._rl, *setup, ranks=self._ranks)
        await self._pool.start()

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()
        await self._relay.close()
        if self._endpoint:
            await self._endpoint.close()

    async def play(self, policy: Policy, prompt: EncodedPrompt, seed: int, n: int) -> list[Rollout]:
        seeds = [derive_key(seed, "episode", index) for index in range(n)]
        played = await gather_or_cancel(*(self._play_episode(policy, prompt, seed) for seed in seeds))
        # If the agent leaves the reward to rl.reward, a 0 for some episodes would leave out those that have its None.
        returned = {rollout.own_reward for rollout, is_unfinished in played if not (is_unfinished or rollout.error)}
        if self._rl.reward and returned == {None}:
            for rollout, _ in played:
                rollout.own_reward = None
        return [rollout for rollout, _ in played]

    async def _play_episode(self, policy: Policy, prompt: EncodedPrompt, seed: int) -> tuple[Rollout, bool]:
        """Also tells whether the agent has given up for lack of turns or context."""
        from graftwork.trainers.rollouts.agent_calls import AgentEpisode

        assert self._pool and self._endpoint
        episode = AgentEpisode(policy, seed, self._warn_once)
        row = {column: prompt.columns.get(column) for column in self._columns} | {"prompt": prompt.content}
        reward, error, is_stopped = None, None, False
        async with self._pool.lease() as worker:
            with self._endpoint.open(episode, self._ports[worker.rank]) as credentials:
                arguments = credentials, row, prompt.origin, derive_key(seed, "agent")
                try:
                    reward = await worker.call("play", *arguments, progress=episode.progress)
                except CallError as failure:
                    error, is_stopped = failure, not worker.is_alive  # it has hung or died, and not only raised
        rollout = _as_rollout(prompt, episode)
        if episode.limit_reached and reward is None and not is_stopped:
            self._warn_once("limit", f"An episode is unfinished, so the agent's reward is 0. {episode.limit_reached}")
            rollout.own_reward = 0.0
            return rollout, True
        if error or not (rollout.samples or episode.limit_reached):
            rollout.error = str(error or _NO_CALL)
        else:
            rollout.own_reward = reward
        return rollout, False

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)


def _as_rollout(prompt: EncodedPrompt, episode: "AgentEpisode") -> Rollout:
    rollout = Rollout(prompt, shows_messages=True, turns=episode.num_calls)
    rollout.tool_calls = sum(len(turn.reply.tool_calls) for turn in episode.tree.turns)
    for line in episode.tree.lines():
        sample, transcript = join_line(line, episode.policy.processor.optional_tokenizer)
        rollout.samples.append(sample)
        rollout.transcripts.append(transcript)
    if episode.limit_reached and rollout.samples:
        rollout.samples[-1] = replace(rollout.samples[-1], finish="length")
    return rollout
