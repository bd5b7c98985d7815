"""A function for `graftwork.launch`, in which rank 1's disk is first slow and then full."""

import resource
import threading

from graftwork import Engine, RunError
from graftwork.checkpoint import state
from graftwork.distributed.parallel_state import get_world_group


def save_while_training(settings, batch, folder):
    """For each rank: whether the slow save was done and visible after two further steps, and the second's error."""
    engine, may_write, write = Engine(settings), threading.Event(), state.write_tensors
    engine.save(folder / "foreground")
    if engine.rank == 1:
        state.write_tensors = lambda *arguments: may_write.wait(60) and write(*arguments)
    pending = engine.start_save(folder / "background")
    for _ in range(2):  # meanwhile rank 0's writer waits in a collective
        engine.forward_backward(batch)
        engine.optim_step(0.1)
    is_visible, is_done = (folder / "background").exists(), pending.is_done()
    may_write.set()
    pending.wait()

    limits, message = resource.getrlimit(resource.RLIMIT_FSIZE), None
    if engine.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        engine.start_save(folder / "full").wait()
    except RunError as error:
        message = str(error)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return get_world_group().all_gather_object((is_done, is_visible, message))
