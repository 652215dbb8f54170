"""Two hosts on one machine: network namespaces joined by a link of limited rate."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from dataclasses import dataclass

INTERFACE = "link0"
ADDRESSES = "192.0.2.1", "192.0.2.2"  # reserved for documentation, and seen only in the namespaces
_CLONE_NEWNET = 0x40000000


class NoNamespacesError(Exception):
    """This user or machine may not make them."""


@dataclass(frozen=True)
class Link:
    namespaces: tuple[str, str]
    ranks_per_host: int = 1

    def enter(self, rank):
        """Moves this thread, and those that it starts, to the rank's host."""
        with open(f"/run/netns/{self.namespaces[rank // self.ranks_per_host]}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE


def bytes_sent():
    """By all ranks of this host, over the link."""
    with open("/proc/thread-self/net/dev") as devices:
        (counts,) = (line.split(":")[1].split() for line in devices if f"{INTERFACE}:" in line)
    return int(counts[8])


def _call(command):
    try:
        subprocess.run(command.split(), check=True, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoNamespacesError(f"{command}: {getattr(error, 'stderr', error)}") from None


@contextlib.contextmanager
def limited_link(rate, ranks_per_host=1):
    """`rate` is in tc's units, such as "1gbit", and holds in each direction."""
    first, second = names = tuple(f"fastdp-{secrets.token_hex(4)}" for _ in ADDRESSES)
    with contextlib.ExitStack() as cleanup:
        for name in names:
            _call(f"ip netns add {name}")
            cleanup.callback(_call, f"ip netns delete {name}")
        _call(f"ip -n {first} link add {INTERFACE} type veth peer name {INTERFACE} netns {second}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _call(f"ip -n {name} address add {address}/24 dev {INTERFACE}")
            _call(f"ip -n {name} link set {INTERFACE} up")
            _call(f"ip -n {name} link set lo up")
            limit = f"tbf rate {rate} burst 1mb latency 50ms"
            _call(f"tc -n {name} qdisc add dev {INTERFACE} root {limit}")
        yield Link(names, ranks_per_host)
