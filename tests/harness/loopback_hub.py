"""A small Hugging Face hub on loopback, and functions for ranks that use it. It avoids slow imports."""

import hashlib
import json
import os
import sys
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from graftwork import Engine, UserError, hub
from graftwork.distributed import downloads, parallel_state

FIRST_COMMIT, LATER_COMMIT = "a" * 40, "b" * 40


class Hub(ThreadingHTTPServer):
    """Serves `repos`: id -> file name -> content. A repository gets a new commit once it has been asked for its latest.

    A content that is a number is only a size.
    """

    def __init__(self, repos, delay):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.delay, self.asked = repos, delay, set()
        self.downloads = []  # (commit, file name) of each whole file that was sent

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"


@contextmanager
def serving(repos, delay=0):
    with Hub(repos, delay) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        owner, name, *route = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        repo, server = f"{owner}/{name}", self.server
        files = server.repos[repo]
        if route[:1] == ["tree"]:
            listed = [{"type": "file", "path": path, "size": _size(data), "oid": "0"} for path, data in files.items()]
            self._send(json.dumps(listed).encode())
        elif route[:1] == ["resolve"]:
            self._send_file(files[route[2]], *route[1:])
        else:
            commit = LATER_COMMIT if repo in server.asked else FIRST_COMMIT
            server.asked.add(repo)
            listed = [{"rfilename": path} for path in files]
            self._send(json.dumps({"id": repo, "sha": commit, "siblings": listed}).encode())

    do_HEAD = do_GET

    def _send_file(self, data, commit, name):
        headers = {"ETag": f'"{hashlib.sha1(repr(data).encode()).hexdigest()}"', "X-Repo-Commit": commit}
        if span := self.headers["range"]:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            data = data[first : last + 1]
        elif self.command == "GET":
            self.server.downloads.append((commit, name))
            time.sleep(self.server.delay)
        self._send(data, headers)

    def _send(self, data, headers=()):
        self.send_response(200)
        for name, value in {"Content-Length": _size(data), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


def _size(data):
    return data if isinstance(data, int) else len(data)


def _join(url, home, ranks_per_node, shares_disk=False):
    """Puts this rank on a node, with that node's cache. The hub's client reads these variables as it is imported."""
    assert "huggingface_hub.constants" not in sys.modules
    node = int(os.environ["RANK"]) // ranks_per_node
    for name in [name for name in os.environ if name.startswith("HF_")]:
        del os.environ[name]
    os.environ |= {"HF_ENDPOINT": url, "HF_HOME": str(home / ("0" if shares_disk else str(node)))}
    os.environ |= {"GROUP_RANK": str(node), "HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def score_online_and_offline(settings, url, home, batch):
    _join(url, home, ranks_per_node=2)
    with hub.pinned_revisions() as revisions:
        online = Engine(settings)
    sys.modules["huggingface_hub.constants"].HF_HUB_OFFLINE = True
    return [(engine.fingerprint, engine.score(batch)) for engine in (online, Engine(settings))], revisions


def score_each(settings, url, home, models, batch):
    """Each rank is a node. Returns each model's fingerprint and scores, or its refusal."""
    _join(url, home, ranks_per_node=1)
    results = []
    for model in models:
        try:
            with hub.pinned_revisions():
                engine = Engine(settings.model_copy(update={"model": model}))
            results.append((engine.fingerprint, engine.score(batch)))
        except UserError as error:
            results.append(str(error))
    return results


def download_to_a_shared_disk(_, url, home):
    """Downloads for longer than the ranks' time-out, and then asks for too much. Returns each rank's refusal."""
    _join(url, home, ranks_per_node=1, shares_disk=True)
    world, untimed = parallel_state.get_world_group(), parallel_state.get_untimed_group()
    world.process_group.set_timeout(timedelta(seconds=0.2))
    snapshot, refusal = downloads.resolve_on_all_ranks("owner/model"), None
    downloads.download_on_each_node("owner/model", snapshot, ["one", "two", "three"], untimed)
    try:
        downloads.download_on_each_node("owner/model", snapshot, ["huge"] * world.rank, untimed)
    except UserError as error:
        refusal = str(error)
    return untimed.all_gather_object(refusal)
