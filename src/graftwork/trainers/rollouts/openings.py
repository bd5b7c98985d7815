"""Opens an episode for each of a few rows, so that `graftwork data` can show what the model will read first."""

import asyncio
import logging

from graftwork.config.settings import Settings
from graftwork.data.dataset import PromptDataset, SeedDataset
from graftwork.data.encoder import EncodedPrompt, RowEncoder
from graftwork.errors import UserError
from graftwork.rng import derive_key
from graftwork.trainers.rollouts.episodes import EnvironmentPlayer
from graftwork.trainers.user_code.failures import last_line

log = logging.getLogger(__name__)


def opened_prompts(settings: Settings, encoder: RowEncoder, dataset: PromptDataset, rows: int) -> list[EncodedPrompt]:
    """Returns the first `rows` prompts with the environment's opening and tools, or none if it has no opening."""
    prompts = [dataset[row] for row in range(min(rows, len(dataset)))]
    if not (settings.rl.environment and prompts):
        return []
    try:
        return asyncio.run(_open_episodes(EnvironmentPlayer(settings, encoder, [dataset]), prompts, settings.seed))
    except UserError as error:  # the rows may be looked at on a machine where the environment cannot run
        if isinstance(dataset, SeedDataset):  # whose rows show nothing without it
            raise
        log.warning("The rows are shown without any opening or tools: %s", last_line(error))
        return []


async def _open_episodes(player: EnvironmentPlayer, prompts: list[EncodedPrompt], seed: int) -> list[EncodedPrompt]:
    try:
        traits = await player.load()
        if not (traits.has_opening or traits.shares_opening):
            return []
        return [await player.preview(prompt, derive_key(seed, row)) for row, prompt in enumerate(prompts)]
    finally:
        await player.close()
