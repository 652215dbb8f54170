"""What the side channel does for ranks on GPUs."""

import gc

import pytest
import torch
import torch.distributed as dist

import fastdp
from fastdp import _C
from fastdp.parallel.peers import Peers
from tests.cuda.test_lost_ranks import outlive, train_until_blocked
from tests.cuda.toolkit import needs_gpu
from tests.parallel.peers.test_peers import eventually, side_threads
from tests.ranks import run
from tests.twins import Setting, run_fused


def serves_and_is_dropped(rank, size):
    gpu = torch.device("cuda", torch.cuda.current_device())
    peers = Peers(None, gpu, 60)
    communicator = peers.communicator(_C.cuda_device(gpu.index, peers.native()))
    row = torch.arange(5.0, device=gpu) + rank
    torch.cuda.synchronize()
    (found,) = peers.serve(lambda _: [row], "row").fetch({1 - rank: None})[1 - rank]
    assert found.is_cpu and torch.equal(found, torch.arange(5.0) + 1 - rank)
    dist.barrier()
    del peers, communicator
    eventually(lambda: not side_threads())


@needs_gpu
def test_gpu_tensors_arrive_on_the_cpu_and_dropped_peers_leave_no_thread():
    run(serves_and_is_dropped, 2, device="cuda")


def one_rank_drops_its_model(job):
    model, optimizer = job.start()
    train_until_blocked(job, model, optimizer)
    if job.rank == 1:
        optimizer.zero_grad()
        del model, optimizer
        gc.collect()
    else:
        with pytest.raises(fastdp.FastdpError, match="rank 1 has exited or closed its model"):
            train_until_blocked(job, model, optimizer)
    outlive(job, 0)


@needs_gpu
def test_a_rank_that_drops_its_model_is_named_although_it_still_serves():
    run_fused(one_rank_drops_its_model, Setting("cuda", "nccl", True))
