"""The ranks beside which the user's code runs: one of each sampling replica."""

from collections.abc import Sequence

from graftwork.config.settings import Settings
from graftwork.distributed import parallel_state
from graftwork.distributed.collectives import SINGLE_RANK, RankGroup
from graftwork.distributed.downloads import node_leaders
from graftwork.distributed.mesh import ParallelDims
from graftwork.files import raise_open_file_limit
from graftwork.trainers.user_code.links import RankLinks
from graftwork.trainers.user_code.process import LocalProcesses

_FILES_PER_EPISODE = 4  # its worker's connection, a reward's, and those of an agent's client


class WorkerRanks:
    """Every rank of `world` must make it. With no arguments, it is this process alone."""

    def __init__(self, ranks: Sequence[int] = (0,), world: RankGroup = SINGLE_RANK) -> None:
        self.ranks, self.nodes = ranks, node_leaders(world)  # a node has the number of its first rank
        self.links = RankLinks(world, ranks[1:] if world.rank == 0 else [0] * (world.rank in ranks))
        self._processes = processes = LocalProcesses()
        self.links.functions |= {name: getattr(processes, name) for name in ("spawn", "ask", "is_asleep", "stop")}
        self.links.functions["allow_files"] = _allow_files

    @classmethod
    def of(cls, settings: Settings) -> "WorkerRanks":
        rl = settings.rl
        if rl.spread is False or not (rl.reward or rl.has_episodes):
            return cls(world=parallel_state.get_untimed_group())
        ranks = replica_ranks(ParallelDims.from_settings(settings.parallel), rl.concurrency)
        return cls(ranks, parallel_state.get_untimed_group())

    async def close(self) -> None:
        """Each rank ends its own workers, so that none is left even if rank 0 has failed."""
        await self.links.close()
        await self._processes.close()


def replica_ranks(dims: ParallelDims, most: int) -> list[int]:
    """Rank 0 comes first. The replicas take the pipeline's stages in turn, since a stage lies on only some nodes."""
    count = min(dims.dp_cp, most)
    return [(turn % dims.pp * dims.dp_cp + turn * dims.dp_cp // count) * dims.tp for turn in range(count)]


async def _allow_files(concurrency: int) -> None:
    raise_open_file_limit(_FILES_PER_EPISODE * concurrency, f"rl.concurrency={concurrency}")
