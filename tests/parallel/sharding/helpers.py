"""What the tests of sharding share."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from fastdp.parallel.peers.service import Service
from tests.twins import settings

sharded = settings(lambda setting: setting.shard)


def fused_only(script):
    """For compare_each: a script that makes its own assertions, and has no twin under DDP."""

    @functools.wraps(script)
    def or_nothing(job):
        if job.fused:
            script(job)
        return {"weights": {}}

    return or_nothing


@contextlib.contextmanager
def fetches():
    """The bytes of state that each of this rank's round trips brings."""
    sizes, fetch = [], Service.fetch

    def counted(service, requests):
        answers = fetch(service, requests)
        sizes.append(sum(part.nbytes for parts in answers.values() for part in parts))
        return answers

    with mock.patch.object(Service, "fetch", counted):
        yield sizes


@contextlib.contextmanager
def common_folder():
    names = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(names)
    yield Path(names[0])
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(names[0])
