"""Writes a checkpoint on a thread, from a copy on the host, while training goes on.

The threads of all ranks meet in a gloo group of their own, and only one save is in flight. So their collectives are
never matched with those of training, nor with those of another save.
"""

import logging
import socket
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from graftwork.checkpoint.state import RankState
from graftwork.distributed import parallel_state
from graftwork.distributed.collectives import RankGroup
from graftwork.engine.adapters import AdapterRegistry, NamedAdapter
from graftwork.engine.estimator import ALLOCATOR_SLACK
from graftwork.engine.free_memory import GIB, free_host_bytes
from graftwork.engine.sizing import Sizer
from graftwork.errors import RunError, UserError

log = logging.getLogger(__name__)

_MOST_OF_FREE = 0.5  # of a host's free memory, for the copies of its ranks. Writing them needs a page cache too


class PendingSave:
    """A checkpoint that is being written. Every rank must call `is_done` and `wait` at the same points."""

    def __init__(self, folder: Path, world: RankGroup, write: Callable[[], None]) -> None:
        self._folder, self._world = folder, world
        executor = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._future = executor.submit(write)
        executor.shutdown(wait=False)

    def is_done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return not self._world.all_reduce_max(not self._future.done())

    def wait(self) -> None:
        """Returns once the folder is in its place. If any rank's write has failed, it raises on every rank."""

        def check() -> None:
            if isinstance(error := self._future.exception(), UserError | RunError):
                raise error
            if error:  # a collective has failed. If a rank has died, then so will the one that shares this error
                cause = (str(error) or repr(error)).splitlines()[0]
                raise RunError(f"Cannot write {self._folder}: {cause:.200}") from error

        self._world.run_on_all(check)

    def join(self) -> None:
        """Waits for this rank's writer alone, and raises nothing."""
        self._future.exception()


class BackgroundSaver:
    def __init__(self, adapters: AdapterRegistry, sizer: Sizer, world: RankGroup) -> None:
        self._adapters, self._sizer, self._world = adapters, sizer, world
        self._config, self._has_lacked_room = sizer.model.config, False

    def start(
        self,
        adapter: NamedAdapter,
        folder: Path,
        counters: Mapping[str, int],
        notes: Mapping[str, Any],
        overwrite: bool,
    ) -> PendingSave:
        """If some rank has no room for a copy, the live tensors are written now, and the thread only publishes them."""
        adapters, group = self._adapters, self._group
        with ExitStack() as stack:
            scratch = stack.enter_context(adapters.new_folder(adapter, folder, overwrite, group))
            # The tokenizer's files are written now, since training goes on using the tokenizer.
            self._world.run_on_rank0(lambda: adapters.write_text_files(adapter, scratch, folder))
            state = adapter.state(counters, notes)
            if is_copied := self._has_room(adapter, state):
                state = state.copied_to_host()
            else:
                state.write(scratch, group)
            publishing = stack.pop_all()

        def write() -> None:
            with publishing:
                try:
                    if is_copied:
                        state.write(scratch, group)
                finally:
                    state.blocks.clear()  # the checksums are read from the files

        pending = PendingSave(folder, self._world, write)
        adapters.wait_for_writer = pending.join
        return pending

    @cached_property
    def _group(self) -> RankGroup:
        return parallel_state.new_host_group(self._world, self._config.settings.parallel.timeout)

    def _has_room(self, adapter: NamedAdapter, state: RankState) -> bool:
        size, host = state.nbytes, socket.gethostname()
        later = 0  # what an RL step moves to the host meanwhile: the optimizer's moments, or a copy to undo it with
        if self._config.settings.is_rl:
            later = 3 * sum(shard.tensor.nbytes for shard in adapter.parameters.local.values())
        needs = self._world.all_gather_object((host, size + later))
        fits = sum(need for name, need in needs if name == host) <= _MOST_OF_FREE * free_host_bytes()
        has_room = not self._world.all_reduce_max(not (fits and self._is_within_the_limit(size)))
        if not (has_room or self._has_lacked_room):
            log.info("There is no room for a copy of the state, so training waits while checkpoints are written.")
        self._has_lacked_room |= not has_room
        return has_room

    def _is_within_the_limit(self, size: int) -> bool:
        """On a CPU the copy shares a rank's limit with the largest step that the sizer may allow."""
        sizer, config = self._sizer, self._config
        if config.runtime.device.type != "cpu" or not (config.settings.memory_gib or sizer.offload):
            return True
        tokens = max(work.micro_batch_tokens for work in (sizer.work(config.micro_batch_tokens), sizer.least_work()))
        # Where the largest micro-batch is recomputed by choice, a smaller one is not, and may fill the memory.
        mode = "none" if config.settings.train.recompute == "auto" and not sizer.offload else sizer.leanest_mode
        cache = config.cache_gib * GIB if config.settings.is_rl else 0
        return sizer.fits(tokens, mode, beside=(size + cache) * (1 + ALLOCATOR_SLACK))
