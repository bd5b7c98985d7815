"""Two hosts on this machine: each has its own network, host name and /etc/hosts, and a veth pair joins them.

All of it is made inside a fresh user namespace, so it needs no privileges and changes nothing of the machine's own.
"""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

ADDRESSES = {"host-a": "192.0.2.1", "host-b": "192.0.2.2"}  # a range that is reserved for examples
_UNSHARE = ["unshare", "--net", "--uts", "--mount"]


class Host:
    def __init__(self, name, launcher, stack):
        """The namespaces last as long as a `cat`, which ends when this process closes its input or dies."""
        self.name = name
        self._holder = stack.enter_context(
            subprocess.Popen([*launcher, "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        )
        self._holder.stdin.write(b"\n")
        assert self._holder.stdout.read(1) == b"\n"
        self.pid = self._holder.pid
        self._network = _network_of(self.pid)
        assert self._network not in (None, _network_of(os.getpid()))
        self.enter = [
            "nsenter",
            f"--target={self.pid}",
            "--preserve-credentials",
            "--user",
            "--net",
            "--uts",
            "--mount",
        ]
        stack.callback(self.kill)

    def run(self, *command):
        subprocess.run([*self.enter, *command], check=True)

    def start(self, script, folder, **options):
        return subprocess.Popen([*self.enter, "bash", "-ec", f'cd "$0"\n{script}', folder], **options)

    def processes(self):
        """Whatever was started on this host and still runs, even if its parent has died."""
        pids = (int(path.name) for path in Path("/proc").glob("[0-9]*"))
        return [pid for pid in pids if pid != self.pid and _network_of(pid) == self._network]

    def kill(self):
        """Stops all of its processes first, so that none of them sees another die."""
        while pids := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with suppress(ProcessLookupError):
                        os.kill(pid, number)

    def set_link(self, state):
        self.run("ip", "link", "set", "dev", "eth0", state)


def why_unavailable():
    if missing := [name for name in ("unshare", "nsenter", "ip", "mount", "hostname") if not shutil.which(name)]:
        return f"{missing[0]} is not installed."
    probe = "ip link add name eth0 type veth peer name eth1 && mount --bind /etc/hosts /etc/hosts"
    tried = subprocess.run([*_UNSHARE, "--map-root-user", "sh", "-c", probe], capture_output=True, text=True)
    return f"This user may not make network namespaces: {tried.stderr.strip()}" if tried.returncode else None


@contextmanager
def two_hosts(folder):
    hosts_file = folder / "hosts"
    hosts_file.write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items()))
    with ExitStack() as stack:
        first = Host("host-a", [*_UNSHARE, "--map-root-user"], stack)
        second = Host("host-b", [*first.enter, *_UNSHARE], stack)
        first.run("ip", "link", "add", "name", "eth0", "type", "veth", "peer", "name", "eth0", "netns", str(second.pid))
        for host in (first, second):
            host.run("hostname", host.name)
            host.run("mount", "--bind", hosts_file, "/etc/hosts")
            host.run("ip", "address", "add", f"{ADDRESSES[host.name]}/24", "dev", "eth0")
            host.run("ip", "link", "set", "dev", "lo", "up")
            host.set_link("up")
        yield first, second


def _network_of(pid):
    with suppress(OSError):  # it has ended, or is another user's
        return Path(f"/proc/{pid}/ns/net").readlink()
    return None
