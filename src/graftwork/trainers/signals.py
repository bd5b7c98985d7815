"""Stops a run on a signal, at a point from which it can be resumed."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from graftwork.distributed import parallel_state
from graftwork.distributed.launch import stop_signals


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


class StopSignals:
    """Defers Ctrl-C and its like until the run's state is consistent, which it is inside `interruptible`.

    There a single process raises `Interrupted` at once, so that a long step does not delay the exit. Several ranks
    must all stop at the same place, so they agree on it as they enter the block.
    """

    def __init__(self) -> None:
        self._received, self._raises_at_once = 0, False
        self.is_interruptible = False  # stays True when an error ends the block
        self._world = parallel_state.get_world_group()

    def install(self, stack: ExitStack) -> None:
        previous = {number: signal.signal(number, self._receive) for number in stop_signals()}

        def restore(error_type: type[BaseException] | None, *_: object) -> None:
            # Once one rank has exited, torchrun sends the others SIGTERM, which would end them before they say why.
            is_failing_rank = error_type is not None and self._world.size > 1
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_IGN if is_failing_rank and number == signal.SIGTERM else handler)

        stack.push(restore)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Marks work that changes nothing which a checkpoint holds."""
        self.is_interruptible = True
        if self._world.size > 1 and (number := self._world.all_reduce_max(self._received)):
            raise Interrupted(number)
        self._raises_at_once = self._world.size == 1
        try:
            self._raise_if_received()
            yield
        finally:
            self._raises_at_once = False
        self.is_interruptible = False

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if not self._received and self._world.size > 1 and self._world.rank == 0:
            with suppress(OSError):  # the terminal may have closed
                os.write(2, b"Stopping after this step. A second Ctrl-C stops without saving.\n")
        self._received = number
        self._raise_if_received()

    def _raise_if_received(self) -> None:
        if self._raises_at_once and self._received:
            self._raises_at_once = False  # a second signal must not cut the save short
            raise Interrupted(self._received)
