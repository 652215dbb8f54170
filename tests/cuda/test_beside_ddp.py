"""What common training loops cost on GPUs, beside DDP."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastdp
from benchmarks import loops
from tests.cuda.simulation import needs_simulation
from tests.cuda.toolkit import needs_gpu
from tests.ranks import run

# Unlike DDP, fastdp aligns the tensors in its buckets.
PADDING_BYTES = 2048


@pytest.fixture(scope="module")
def tables():
    return run(loops.measure, 2, loops.USUAL, device="cuda")


@needs_simulation
@pytest.mark.cuda_core
@pytest.mark.xdist_group("loops")
@pytest.mark.parametrize("cost", ["peak bytes", "NCCL launches", "host waits"])
@pytest.mark.parametrize("loop", loops.USUAL)
def test_a_loop_costs_no_more_than_under_ddp(tables, loop, cost):
    padding = PADDING_BYTES if cost == "peak bytes" else 0
    for rank, table in enumerate(tables):
        assert table[loop]["fastdp"][cost] <= table[loop]["DDP"][cost] + padding, (
            rank,
            table[loop],
        )


@needs_simulation
@pytest.mark.cuda_core
@pytest.mark.xdist_group("loops")
@pytest.mark.parametrize("loop", loops.USUAL)
def test_only_the_ranks_reports_are_outside_torchs_allocator(tables, loop):
    assert all(table[loop]["fastdp"]["bytes outside torch"] < 32 << 10 for table in tables)


def subgraphs(wrap, **options):
    graphs = []
    net = nn.Sequential(*(nn.Linear(512, 512) for _ in range(3))).cuda()
    compiled = torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)
    model = wrap(compiled, bucket_cap_mb=1, **options)
    model(torch.ones(2, 512).cuda()).sum().backward()
    torch.compiler.reset()
    return len(graphs)


def counts_subgraphs(rank, size):
    expected = subgraphs(DistributedDataParallel, static_graph=True)
    assert expected > 1
    assert subgraphs(fastdp.fuse, static_graph=True) == expected
    assert subgraphs(fastdp.fuse, transport="peer") == expected


@needs_gpu
def test_a_compiled_model_is_split_as_under_ddp():
    run(counts_subgraphs, 2, device="cuda")
