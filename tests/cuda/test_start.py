"""Starting on a GPU that is full, that the build lacks, or whose group has options."""

import io
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastdp
from fastdp.errors import UnavailableError
from tests.cuda.simulation import configure, nccl_max_ctas, needs_simulation
from tests.ranks import run
from tests.twins import Job, Setting, assert_close, run_fused, settings, weights

NCCL = Setting("cuda", "nccl", False)
sharded = settings(lambda setting: setting.device == "cuda" and setting.shard)


def starts_with_a_full_cache(job):
    configure(memory_mib=64)
    net = job.mlp()
    torch.empty(torch.cuda.mem_get_info()[0], dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[0] == 0
    job.train(*job.start(model=net), 1)  # which fails after a fall-back

    # This copies its shard in the first step, to encode the change.
    net = torch.nn.Linear(1024, 1024).cuda()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    model = job.wrap(net, optimizer, compress="int8", overlap="forward")
    model(job.randn(2, 1024)).sum().backward()
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] >> 21 << 21, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info()[0] < net.weight.nbytes // 2
    optimizer.step()
    model.close()


@needs_simulation
@sharded
def test_memory_that_torch_has_cached_is_taken_back(setting):
    run_fused(starts_with_a_full_cache, setting)


def counts_its_shard(job):
    net = torch.nn.Linear(512, 512).cuda()
    before = torch.cuda.memory_allocated()
    model, optimizer = job.start(model=net)
    assert torch.cuda.memory_allocated() - before >= net.weight.nbytes // job.world_size

    model(job.randn(2, 512)).sum().backward()
    optimizer.step()
    if job.rank == 0:
        torch.save(optimizer.state_dict(), io.BytesIO())
    dist.barrier()
    return [gpu for gpu in range(2) if torch._C._cuda_hasPrimaryContext(gpu)]


@needs_simulation
@sharded
def test_torch_counts_the_shard_and_a_rank_that_serves_it_keeps_to_its_own_gpu(setting):
    assert run_fused(counts_its_shard, setting) == [[0], [1]]


def lacks_kernels_for_gpu_1(rank, size):
    configure(gpu_without_kernels=1)
    with pytest.raises(UnavailableError, match=r"on rank 1, .*TORCH_CUDA_ARCH_LIST"):
        Job(rank, size, NCCL).start()

    def train():
        job = Job(rank, size, NCCL, fused=False)
        model, optimizer = job.start()
        assert type(model) is DistributedDataParallel
        job.train(model, optimizer, 2)
        return weights(model)

    expected = train()
    with fastdp.install(), warnings.catch_warnings(record=True) as caught:
        assert_close(train(), expected, tolerance=0)
    return [str(warning.message) for warning in caught]


@needs_simulation
def test_an_unchanged_script_gets_torchs_ddp_if_one_rank_cannot_run_the_kernels():
    (warning,), silence = run(lacks_kernels_for_gpu_1, 2, device="cuda")
    assert "gets torch's DistributedDataParallel" in warning and not silence


def has_nccl_options(job):
    options = dist.ProcessGroupNCCL.Options()
    options.config.max_ctas = 5
    job.options["process_group"] = group = dist.new_group(backend="nccl", pg_options=options)
    dist.all_reduce(job.randn(1), group=group)  # so that the next communicator is fastdp's
    job.train(*job.start(), 1)
    return nccl_max_ctas()


@needs_simulation
def test_the_communicator_has_the_options_of_the_process_group():
    assert run_fused(has_nccl_options, NCCL) == [5, 5]
