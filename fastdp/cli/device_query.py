"""`fastdp device_query`: what each GPU is."""

import argparse

import torch

from fastdp.cli import devices

SUMMARY = "describe GPUs, as `caffe device_query` does"


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", metavar="0,1", default="all", help="which ones (default: all)")


def run(*, gpus: str) -> None:
    if gpus == "all" and not torch.cuda.device_count():
        print("There is no GPU that torch can use. `fastdp env` may tell why.")
        return
    for device in devices.choose(gpus, None):
        found = torch.cuda.get_device_properties(device)
        facts = {
            "Device id": device.index,
            "Major revision number": found.major,
            "Minor revision number": found.minor,
            "Name": found.name,
            "Total global memory": found.total_memory,
            "Number of multiprocessors": found.multi_processor_count,
        }
        for name, value in facts.items():
            print(f"{name + ':':<31}{value}")
