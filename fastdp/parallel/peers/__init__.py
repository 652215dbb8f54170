"""How the ranks of a process group talk to each other, outside the engine's own transports."""

from fastdp.parallel.peers.peers import Peers
from fastdp.parallel.peers.service import Service
from fastdp.parallel.peers.side_channel import log

__all__ = ["Peers", "Service", "log"]
