"""Opens an episode for each of a few rows, so that `graftwork data` can show what the model will read first."""

import asyncio
import logging

from graftwork.config.settings import Settings
from graftwork.data.dataset import PromptDataset
from graftwork.data.encoder import EncodedPrompt, RowEncoder
from graftwork.errors import UserError
from graftwork.rng import derive_key
from graftwork.trainers.environments.host import EnvironmentHost, EpisodeKey
from graftwork.trainers.environments.protocol import Opening, Task
from graftwork.trainers.rewards.scorer import all_columns
from graftwork.trainers.user_code.pool import WorkerPool
from graftwork.trainers.user_code.process import CallError

log = logging.getLogger(__name__)


def opened_prompts(settings: Settings, encoder: RowEncoder, dataset: PromptDataset, rows: int) -> list[EncodedPrompt]:
    """Returns the first `rows` prompts with the environment's opening and tools, or none if it has no opening."""
    prompts = [dataset[row] for row in range(min(rows, len(dataset)))]
    if not (settings.rl.environment and prompts):
        return []
    try:
        openings = asyncio.run(_open_episodes(settings, prompts, all_columns([dataset])))
    except (UserError, CallError) as error:  # the rows may be looked at on a machine where the environment cannot run
        log.warning("The rows are shown without any opening or tools: %s", str(error).strip().splitlines()[-1])
        return []
    return [encoder.with_opening(prompt, *opening) for prompt, opening in zip(prompts, openings, strict=False)]


async def _open_episodes(settings: Settings, prompts: list[EncodedPrompt], columns: list[str]) -> list[Opening]:
    pool = WorkerPool(f"rl.environment={settings.rl.environment}", settings.rl, EnvironmentHost, settings, columns)
    pool.isolate, openings = False, []
    try:
        await pool.start()
        async with pool.lease() as worker:
            for number, prompt in enumerate(prompts if pool.description.has_opening else ()):
                seed = derive_key(settings.seed, "task", number)
                task = Task({column: prompt.columns.get(column) for column in columns}, prompt.origin, seed)
                openings.append(await worker.call("open", EpisodeKey(number, task, seed)))
                await worker.call("end", number)
    finally:
        await pool.close()
    return openings
