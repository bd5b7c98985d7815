"""Plays episodes with an environment. Sampled tokens are never encoded again."""

import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from itertools import count

from graftwork.config.seed_sources import SeedSource
from graftwork.config.settings import Settings
from graftwork.data.dataset import PromptDataset
from graftwork.data.encoder import EncodedPrompt, RowEncoder
from graftwork.data.messages import Message, Tools, parse_messages
from graftwork.engine import Sample
from graftwork.errors import UserError
from graftwork.rng import derive_key
from graftwork.trainers.environments.host import EnvironmentHost, EpisodeKey
from graftwork.trainers.environments.protocol import AtCapacity, Ending, EnvironmentTraits, Opening, Reply, Task
from graftwork.trainers.rewards.scorer import all_columns
from graftwork.trainers.rollouts.capacity import CapacityQueue
from graftwork.trainers.rollouts.player import Player
from graftwork.trainers.rollouts.records import Rollout, Transcript
from graftwork.trainers.rollouts.sampling_loop import Policy
from graftwork.trainers.user_code.failures import last_line
from graftwork.trainers.user_code.pool import WorkerPool
from graftwork.trainers.user_code.process import CallError
from graftwork.trainers.user_code.rank_workers import Worker
from graftwork.trainers.user_code.ranks import WorkerRanks
from graftwork.trainers.user_code.tasks import gather_or_cancel

log = logging.getLogger(__name__)

_MOST_CHARS_PER_TOKEN = 64  # an observation that is too long even at this rate is not tokenized


class EnvironmentPlayer(Player):
    name = "environment"

    def __init__(
        self,
        settings: Settings,
        encoder: RowEncoder,
        datasets: Sequence[PromptDataset],
        ranks: WorkerRanks | None = None,
    ) -> None:
        self._settings, self._encoder, self._datasets = settings, encoder, datasets
        self._columns, self._numbers = all_columns(datasets), count()
        self._what = f"rl.environment={settings.rl.environment}"
        self._pool = WorkerPool(self._what, settings.rl, EnvironmentHost, settings, self._columns, ranks=ranks)
        self._queue = CapacityQueue(self._what, settings.rl.timeout)

    async def load(self) -> EnvironmentTraits:
        await self._pool.start()
        self._traits: EnvironmentTraits = self._pool.description
        self.gives_state = self._traits.gives_state
        if not self._traits.needs_isolation and self._pool.isolate is None:
            self._pool.isolate = False
        return self._traits

    async def start(self) -> None:
        await self.load()
        if not (self._traits.gives_reward or self._settings.rl.reward or self._settings.algorithm == "distill"):
            raise UserError(f"{self._what} gives no reward. Add a get_reward method, or give rl.reward.")
        for dataset in self._datasets:
            for row in dataset.trainable[:1]:
                prompt = dataset[int(row)]
                self._encoder.with_opening(prompt, "", self._shown(self._traits.tools))  # they may have no place
                if self._traits.is_remote or isinstance(prompt.source, SeedSource):
                    await self.preview(prompt, self._settings.seed)
        if self._shown(self._traits.tools) and self._encoder.processor.reply_format.calls.name is None:
            log.warning("The chat template writes tool calls in no known format, so only Qwen's <tool_call> is read.")

    async def close(self) -> None:
        await self._pool.close()

    async def preview(self, prompt: EncodedPrompt, seed: int) -> EncodedPrompt:
        """The prompt with an episode's opening. No episode is played."""
        try:
            return await self._open_once(prompt, self._task(prompt, seed))
        except CallError as error:
            reason = last_line(error)
            raise UserError(f"{self._what} cannot begin an episode for {prompt.origin}: {reason}") from None

    async def play(self, policy: Policy, prompt: EncodedPrompt, seed: int, n: int) -> list[Rollout]:
        task = self._task(prompt, seed)
        first_turns: Sequence[Awaitable[Sample] | None] = [None] * n
        if self._traits.shares_opening:
            try:
                self._check_length(policy, prompt := await self._open_once(prompt, task))
            except CallError as error:
                return [Rollout(prompt, error=str(error)) for _ in range(n)]
        if not self._traits.has_opening:
            first_turns = policy.loop.submit(policy.request(prompt.ids, seed, prompt.origin, n))
        episodes = (
            self._play_episode(policy, prompt, task, derive_key(seed, "episode", index), first_turn)
            for index, first_turn in enumerate(first_turns)
        )
        return await gather_or_cancel(*episodes)

    def _task(self, prompt: EncodedPrompt, seed: int) -> Task:
        row = {column: prompt.columns.get(column) for column in self._columns}
        if isinstance(prompt.source, SeedSource):
            return Task(row, prompt.origin, prompt.columns["seed"], has_prompt=False)
        return Task(row, prompt.origin, derive_key(seed, "task"))

    async def _open_once(self, prompt: EncodedPrompt, task: Task) -> EncodedPrompt:
        key = EpisodeKey(next(self._numbers), task, task.seed)
        async with self._episode(key, opens=True, is_preview=True) as (_, opening):
            return self._encoder.with_opening(prompt, opening.text, opening.tools)

    async def _play_episode(
        self, policy: Policy, prompt: EncodedPrompt, task: Task, seed: int, first_turn: Awaitable[Sample] | None
    ) -> Rollout:
        key = EpisodeKey(next(self._numbers), task, derive_key(seed, "environment"))
        rollout = Rollout(prompt, shows_messages=self._traits.takes_messages)
        turn = await first_turn if first_turn else None
        try:
            async with self._episode(key, opens=turn is None) as (worker, opening):
                ending = await self._take_turns(policy, worker, key, seed, rollout, turn or opening)
            rollout.own_reward, rollout.state = ending
        except CallError as error:
            rollout.error = str(error)
        return rollout

    @asynccontextmanager
    async def _episode(
        self, key: EpisodeKey, *, opens: bool, is_preview: bool = False
    ) -> AsyncIterator[tuple[Worker, Opening]]:
        """Lends an episode a worker, and closes it there. If it is cancelled, stopping the pool does that."""
        async with self._pool.lease(is_preview=is_preview) as worker:
            with ExitStack() as place:
                try:
                    opening = await self._open(worker, key) if opens else Opening()
                    place.enter_context(self._queue.running())
                    yield worker, opening
                except Exception:
                    await self._end(worker, key)
                    raise
                await self._end(worker, key)

    async def _open(self, worker: Worker, key: EpisodeKey) -> Opening:
        since = time.monotonic()
        while isinstance(opening := await worker.call("open", key), AtCapacity):
            await self._end(worker, key)
            await self._queue.wait(opening, since)
        if not (key.task.has_prompt or opening.text):
            raise UserError(f"data.train is not set, and {self._what} begins with no text. Give the prompts as data.")
        return Opening(opening.text, self._shown(opening.tools))

    async def _end(self, worker: Worker, key: EpisodeKey) -> None:
        if worker.is_alive:
            with suppress(CallError):  # its process has then been killed
                await worker.call("end", key.number)

    def _shown(self, tools: Tools) -> Tools:
        processor = self._encoder.processor
        if self._traits.needs_tools or (processor.has_template and processor.renderer(with_tools=True).shows_tools):
            return tools
        return ()

    def _check_length(self, policy: Policy, prompt: EncodedPrompt) -> None:
        asked = self._settings.data.max_length if isinstance(prompt.source, SeedSource) else None
        if len(prompt.ids) > (longest := min(policy.config.longest_prompt(), asked or math.inf)):
            where = " in data.max_length" if longest == asked else ""
            raise CallError(f"Its opening makes a prompt of {len(prompt.ids):,} tokens; {longest:,} fit{where}.")

    async def _take_turns(
        self, policy: Policy, worker: Worker, key: EpisodeKey, seed: int, rollout: Rollout, start: Sample | Opening
    ) -> Ending:
        """Adds each turn to `rollout` as it is taken, so that an episode which fails shows how far it got."""
        longest_prompt = policy.config.longest_prompt()
        if isinstance(start, Opening):
            opening = start
            rollout.prompt = prompt = self._encoder.with_opening(rollout.prompt, opening.text, opening.tools)
            self._check_length(policy, prompt)
            (turn,) = await policy.loop.sample(policy.request(prompt.ids, derive_key(seed, "turn", 0), prompt.origin))
        else:
            opening, turn = Opening(), start
        prompt, replies, earlier = rollout.prompt, list[Reply](), list[Message]()
        shown = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
        rollout.samples, rollout.transcripts = [turn], [transcript := Transcript(shown, [])]
        while True:
            text, message = self._read(policy, turn, opening.tools)
            rollout.turns, rollout.tool_calls = rollout.turns + 1, rollout.tool_calls + len(message.tool_calls)
            is_last = rollout.turns == self._settings.rl.max_turns or turn.finish == "length"
            replies.append(Reply(text, message.as_dict(), is_last))
            transcript.completion.append(message.as_dict())
            outcome = await worker.call("step", key, replies)
            if isinstance(outcome, Ending):
                return outcome
            if is_last or len(str(outcome.messages)) > _MOST_CHARS_PER_TOKEN * longest_prompt:
                break
            following = parse_messages(list(outcome.messages), "The observation")
            between = self._encoder.encode_continuation(
                prompt, turn.completion_ids, message, following, opening.tools, earlier=earlier
            )
            if len(context := turn.prompt_ids + turn.completion_ids + between) > longest_prompt:
                break
            earlier += [message, *following]
            transcript.completion.extend(outcome.messages)
            rollout.tool_errors += outcome.tool_errors
            request = policy.request(context, derive_key(seed, "turn", rollout.turns), prompt.origin)
            (turn,) = await policy.loop.sample(request)
            between_text = self._encoder.tokenizer.decode(between, keep_special_tokens=False)
            rollout.samples = [rollout.samples[0].continued(between, between_text, turn)]
        rollout.samples = [replace(rollout.samples[0], finish="length")]
        return await worker.call("cut_short", key, replies)

    def _read(self, policy: Policy, turn: Sample, tools: Tools) -> tuple[str, Message]:
        processor, request = self._encoder.processor, policy.blank
        text = processor.decode_reply(turn.completion_ids)
        if not self._traits.takes_messages:
            return text, Message("assistant", text)
        parser = processor.reply_format.parser(
            turn.prompt_ids, tools, stop_ids=request.stop_ids, stop_strings=request.sampling.stop
        )
        return text, parser.read(turn.completion_ids, True)
