"""Runs as each Python starts under tests/cuda/simulate: `fastdp._C` is the simulation's build."""

import os
import sys
from importlib.machinery import PathFinder


class SimulatedExtension:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "fastdp._C":
            return None
        build = os.environ["FASTDP_SIMULATION"]
        if spec := PathFinder.find_spec(name, [build]):
            return spec
        raise ImportError(f"{build} was built for another Python. Delete it, and run again.")


sys.meta_path.insert(0, SimulatedExtension)
