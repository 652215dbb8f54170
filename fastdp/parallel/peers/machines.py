"""Which ranks share a machine, and so reach each other without its link."""

import os
import socket
from itertools import groupby

from fastdp.parallel.peers.peers import Peers
from fastdp.parallel.peers.side_channel import log


def ranks_per_machine(peers: Peers) -> int:
    """Collective. It is 1 unless every machine has a run of ranks, all of one length."""
    network = os.readlink("/proc/thread-self/ns/net")
    machines = peers.all_gather_json(f"{socket.gethostname()} {network}")
    lengths = [len(list(run)) for _, run in groupby(machines)]
    if len(set(lengths)) == 1 and len(lengths) == len(set(machines)):
        return lengths[0]
    if peers.rank == 0:
        log.warning(
            "Each rank sends its own compressed gradients between the machines. To sum them on a "
            "machine first, give every machine the same number of ranks, numbered in a row."
        )
    return 1
