"""A Caffe net file as a torch module. docs/net-files.md describes the layers."""

from fastdp.netfile.graph import load
from fastdp.netfile.layers import register_layer

__all__ = ["load", "register_layer"]
