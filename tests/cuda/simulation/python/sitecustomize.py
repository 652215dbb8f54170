"""Runs as each Python starts under tests/cuda/simulate: `fastdp._C` is the simulation's build."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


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

# This file hides any other of its name, such as that of `fastdp run`, which in turn runs the next.
here = os.path.dirname(__file__)
sys.path[:] = [entry for entry in sys.path if entry != here]
if hidden := PathFinder.find_spec("sitecustomize"):
    hidden.loader.exec_module(module_from_spec(hidden))
sys.path.append(here)
