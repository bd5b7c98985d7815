"""Worker processes, with code that was written for a single process."""

import asyncio
import runpy
import sys
from pathlib import Path

import psutil
import pytest
from harness.runs import assert_all_end

from graftwork.config.sections.objectives import RlSettings
from graftwork.trainers.user_code.forking import ImportWatch
from graftwork.trainers.user_code.pool import WorkerPool
from graftwork.trainers.user_code.process import CallTimeoutError
from graftwork.trainers.user_code.tasks import cancel_and_wait

HOST = """
import asyncio, multiprocessing, os, time
from graftwork.trainers.user_code.calls import awaited

class Host:
    def __init__(self):
        self.log = open(__file__ + ".log", "a")
        self.log.write("loaded ")

    def terminates_a_child(self):
        child = multiprocessing.get_context("fork").Process(target=sum, args=(range(10**11),))
        child.start(), time.sleep(0.05), child.terminate(), child.join(5)
        return child.exitcode

    def hangs(self):
        async def wait():
            try:
                await asyncio.sleep(600)
            finally:
                self.log.write("finally ")

        try:
            awaited(wait())
        except:
            pass

    def close(self):
        self.log.write("closed ")
"""


@pytest.mark.parametrize(
    ("code", "obstacle"),
    [
        ("import sqlite3; held = sqlite3.connect(__file__ + '.db'); held.execute('create table t (a)')", "code.py.db"),
        ("held = open(__file__)", "code.py"),
        ("import socket; held, _ = socket.socketpair()", "connection"),
        ("from subprocess import *; held = Popen(['true'], stdout=PIPE).stdout", "pipe"),
        ("held = open(__file__ + '.log', 'a')", None),
    ],
)
def test_an_import_is_forked_only_if_it_holds_nothing_that_forks_would_share(tmp_path, code, obstacle):
    (tmp_path / "code.py").write_text(code)
    watch = ImportWatch()
    module = runpy.run_path(f"{tmp_path}/code.py")
    found = watch.fork_obstacle()
    module["held"].close()
    assert obstacle in found if obstacle else found is None


def test_a_worker_ends_its_call_and_its_log_cleanly_and_no_fork_outlasts_the_pool(tmp_path, monkeypatch):
    (tmp_path / "worker_host.py").write_text(HOST)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    pool = WorkerPool("host", RlSettings(timeout=1), __import__("worker_host").Host)
    others = set(psutil.Process().children(recursive=True))

    async def call(method):
        async with pool.lease() as worker:
            return await worker.call(method)

    async def use():
        try:
            await pool.start()
            assert await call("terminates_a_child") == -15
            with pytest.raises(CallTimeoutError):
                await call("hangs")
            assert Path(tmp_path, "worker_host.py.log").read_text() == "loaded finally closed "
            forking = [asyncio.create_task(call("hangs")) for _ in range(8)]
            await asyncio.sleep(0)
            await cancel_and_wait(*forking)
        finally:
            await pool.close()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(use())
    assert_all_end([process.pid for process in set(psutil.Process().children(recursive=True)) - others])
