"""A pool of worker processes that have all loaded the same code of the user's.

Only rank 0 uses pools, so one count keeps `rl.concurrency` for the whole job. Their processes run beside every data
rank, and each call or episode goes to the rank that has the fewest.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import Any

from graftwork.config.sections.objectives import RlSettings
from graftwork.errors import UserError
from graftwork.trainers.user_code.failures import last_line
from graftwork.trainers.user_code.process import CallError
from graftwork.trainers.user_code.rank_workers import RankWorkers, Worker
from graftwork.trainers.user_code.ranks import WorkerRanks
from graftwork.trainers.user_code.tasks import gather_or_cancel
from graftwork.trainers.user_code.ties import Findings, Tie

log = logging.getLogger(__name__)

_WAIT_SECONDS = 0.1  # a call that has taken so long, and is asleep, is taken to be waiting for something
_TRIAL_SECONDS = 5  # that further leases wait for the trials to end, before they too start on rank 0


class ByRank(dict[int, Any]):
    """An argument of a host that differs from rank to rank."""


class WorkerPool:
    """`make_host(*arguments)` is called in a worker, and loads the user's code. `what` names that code in errors.

    With `forks_on_demand`, calls take turns in one process of each rank until one of them is seen to wait. Code that
    only computes then keeps its state, and any model that it loads, in one place.

    While `rl.spread` is unset, leases stay on rank 0 until `trials` of them have ended well, to see whether anything
    ties the code to that rank or its node. Code that `is_portable` is known to have no such ties.
    """

    def __init__(
        self,
        what: str,
        rl: RlSettings,
        make_host: Callable[..., Any],
        *arguments: Any,
        ranks: WorkerRanks | None = None,
        forks_on_demand: bool = False,
        trials: int = 1,
        is_portable: bool = False,
    ) -> None:
        self._what, self._rl, self._ranks = what, rl, ranks or WorkerRanks()
        self.isolate = rl.isolate  # its owner may set this before the first lease
        self._warns_of_globals = rl.isolate is None
        self._slots, self._turn, self._changed = asyncio.Semaphore(rl.concurrency), asyncio.Lock(), asyncio.Event()
        self._may_fork, self._probed_at, self._probes = not forks_on_demand or bool(rl.isolate), 0.0, count()
        may_be_tied = rl.spread is None and not is_portable
        used = [0] if may_be_tied and rl.isolate is False else self._ranks.ranks
        finds_ties = may_be_tied and len(used) > 1
        # Forked processes act the same beside any rank of one node.
        needs_trials = finds_ties and (not self._may_fork or any(self._ranks.nodes))
        self._trials_left, self._trials_began = trials if needs_trials else 0, 0.0
        self._all: list[RankWorkers] = []
        for rank in used:
            setup = finds_ties, make_host, *(one[rank] if isinstance(one, ByRank) else one for one in arguments)
            self._all.append(RankWorkers(self._ranks.links, rank, setup, rl.timeout, self._review, self._may_fork))
        self._home, self._in_use = self._all[0], self._all

    @property
    def description(self) -> Any:
        """The host's attribute of this name."""
        return self._home.description

    async def start(self) -> None:
        """Loads the code now, so that mistakes are found early."""
        findings = await self._load(self._home)
        if self.isolate is None and self._home.fork_obstacle:
            self.isolate = False
            self._in_use = self._in_use if self._rl.spread else [self._home]
            log.info(
                "%s %s as it is imported, so its calls take turns in one process%s. rl.isolate=true forks all the "
                "same.",
                self._what,
                self._home.fork_obstacle,
                " of each data rank" if len(self._in_use) > 1 else "",
            )
        self._review(findings)
        others = self._in_use[1:]
        reasons = await gather_or_cancel(*map(self._load_elsewhere, others))
        if failed := {workers: reason for workers, reason in zip(others, reasons, strict=True) if reason}:
            first, reason = next(iter(failed.items()))
            problem = f"Rank {first.rank} cannot take a share of the calls. {reason.rstrip('.')}."
            if self._rl.spread:
                raise UserError(f"{problem} Give every node the same files, or set rl.spread=false.")
            self._in_use = [workers for workers in self._in_use if workers not in failed]
            log.warning("%s So they run on %d of %d data ranks.", problem, len(self._in_use), len(self._all))
            await asyncio.gather(*(workers.close() for workers in failed))

    @asynccontextmanager
    async def lease(self, *, is_retry: bool = False, is_preview: bool = False) -> AsyncIterator[Worker]:
        """One of `rl.concurrency` places. Without isolation, all of a rank's share one worker.

        While `rl.spread` is unset, a retry runs on the first node. A preview runs too little code to serve as a trial.
        """
        async with self._slots:
            workers = await self._free_rank(on_first_node=is_retry and self._rl.spread is None)
            worker = workers.first if self.isolate is False else workers.take_worker()
            workers.num_leased, workers.num_served = workers.num_leased + 1, workers.num_served + 1
            earlier_failures = worker.num_failures
            try:
                yield worker
            finally:
                workers.num_leased -= 1
                if worker.num_failures > earlier_failures:
                    self._count_failure(workers)
                elif self._trials_left and not is_preview:
                    self._trials_left -= 1
                if self.isolate is not False:
                    workers.idle.append(worker)
                self._changed.set()

    async def close(self) -> None:
        await asyncio.gather(*(workers.close() for workers in self._all))

    async def _load(self, workers: RankWorkers) -> Findings:
        await self._ranks.links.call(workers.rank, "allow_files", self._rl.concurrency)
        try:
            return (await workers.first.running_process()).findings
        except CallError as error:
            raise UserError(f"{self._what} cannot be loaded: {last_line(error)}") from None

    async def _load_elsewhere(self, workers: RankWorkers) -> str | None:
        """Returns why this rank cannot stand in for rank 0, if it cannot."""
        try:
            await self._load(workers)
        except UserError as error:
            return str(error)
        is_same = workers.files_digest == self._home.files_digest
        return None if is_same else f"Its copy of {self._what} differs from that of rank 0."

    def _review(self, findings: Findings) -> None:
        if findings.tie:
            self._keep_to(findings.tie)
        if findings.changed_global and self._warns_of_globals:
            self._warns_of_globals = False
            log.warning(
                "%s changes %s, of which each of its processes has a copy. Set rl.isolate=false if they must share "
                "it, or else rl.isolate=true.",
                self._what,
                findings.changed_global,
            )

    def _keep_to(self, tie: Tie) -> None:
        nodes = self._ranks.nodes
        kept = [one for one in self._in_use if (nodes[one.rank] if tie.is_to_node else one.rank) == 0]
        if dropped := [workers for workers in self._in_use if workers not in kept]:
            self._in_use, where = kept, "the first node" if tie.is_to_node else "rank 0"
            if any(workers.num_served for workers in dropped):
                outcome = f"from now on it runs on {where} alone. To have it there from the start, set rl.spread=false"
                log.warning("%s %s, so %s.", self._what, tie.reason, outcome)
            else:
                log.info(
                    "%s %s, so it runs on %s alone. rl.spread=true spreads it anyway.", self._what, tie.reason, where
                )

    def _count_failure(self, workers: RankWorkers) -> None:
        """Gives up on a rank of another node once most of its leases have failed, unless `rl.spread` is set."""
        workers.num_failed += 1
        mostly_fails = 2 * workers.num_failed > workers.num_served - workers.num_leased
        if mostly_fails and self._rl.spread is None and self._ranks.nodes[workers.rank] and workers in self._in_use:
            self._in_use = [one for one in self._in_use if one is not workers]
            log.warning(
                "%s fails on rank %d, whose node may lack a file, a program or an environment variable. That rank "
                "takes no more calls. rl.spread=true keeps it in use.",
                self._what,
                workers.rank,
            )

    async def _free_rank(self, on_first_node: bool) -> RankWorkers:
        async with self._turn:  # which is fair, so that calls are made in the order in which they were asked for
            self._trials_began = self._trials_began or time.monotonic()
            while not (free := self._free_ranks(on_first_node)):
                self._changed.clear()
                await self._look_for_waiting()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_WAIT_SECONDS):
                        await self._changed.wait()
            return min(free, key=lambda workers: (workers.num_leased, workers.num_served))

    def _free_ranks(self, on_first_node: bool) -> list[RankWorkers]:
        candidates = [one for one in self._in_use if not (on_first_node and self._ranks.nodes[one.rank])]
        if self._trials_left and len(candidates) > 1:
            is_patient = time.monotonic() - self._trials_began < _TRIAL_SECONDS
            candidates = [] if self._home.num_leased and is_patient else [self._home]
        return [workers for workers in candidates if workers.idle or self._may_fork or self.isolate is False]

    async def _look_for_waiting(self) -> None:
        """Asks one rank at a time, since there may be hundreds."""
        if self._may_fork or time.monotonic() - self._probed_at < _WAIT_SECONDS:
            return
        if slow := [workers.first for workers in self._in_use if workers.first.call_seconds >= _WAIT_SECONDS]:
            self._probed_at = time.monotonic()
            if await slow[next(self._probes) % len(slow)].is_asleep():
                self._may_fork = True
                self._changed.set()
