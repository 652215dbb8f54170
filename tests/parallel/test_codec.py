"""compress="int8" and "int4". The reference is the exact mean, and a bound on the rounding."""

import copy
import functools
import itertools
import logging

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import fastdp
from tests import network
from tests.ranks import run
from tests.twins import Job, Setting, assert_close, run_fused, settings, weights

STEPS = {"int8": 127, "int4": 7}
BLOCK, MOST_EXACT = 64, 4096
SIZES = 1, 77, MOST_EXACT, MOST_EXACT + 1, 9000, 12_800


class Weighted(nn.Module):
    """Its gradients are its inputs. An input of None leaves that weight unused."""

    def __init__(self, sizes=SIZES):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(size) for size in sizes)

    def forward(self, inputs):
        pairs = zip(self.weights, inputs, strict=True)
        return sum((w * x).sum() for w, x in pairs if x is not None)


def start(job, make=torch.optim.SGD, sizes=SIZES, dtype=torch.float32, **options):
    torch.manual_seed(0)
    module = Weighted(sizes).to(job.device, dtype)
    optimizer = make(module.parameters(), lr=0.25)
    job = Job(job.rank, job.world_size, job.setting, options=job.options | options)
    return job.wrap(module, optimizer), optimizer


def terms(rank, device="cpu", seed=0, sizes=SIZES, dtype=torch.float32):
    """Each block has a magnitude of its own."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    return [
        (torch.randn(n, generator=generator) * 3.0 ** -(torch.arange(n) // BLOCK % 5)).to(
            device, dtype
        )
        for n in sizes
    ]


def gradients(model):
    return [None if p.grad is None else p.grad.clone().cpu() for p in model.parameters()]


def step_of(values, compress):
    """For each element, the distance between two codes of its block."""
    blocks = F.pad(values.float().abs(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
    largest = blocks.amax(1).repeat_interleave(BLOCK)[: len(values)]
    return largest * (1 + 2**-7) / STEPS[compress]


def assert_rounded_mean(found, by_rank, compress):
    stacked = torch.stack(by_rank).float().cpu()
    slack = 2 * torch.finfo(found.dtype).eps * stacked.abs().amax(0) + 1e-7
    error = (found.float() - stacked.mean(0)).abs()
    if len(found) <= MOST_EXACT:
        assert (error <= slack).all()
        return
    step = torch.stack([step_of(term, compress) for term in stacked]).mean(0)
    growth = (1 + 1.01 / STEPS[compress]) ** 2 - 1
    assert (error <= step * STEPS[compress] * growth + slack).all()
    assert (error > slack).any() or found.dtype != torch.float32, "nothing was rounded"


def assert_alike_on_all_ranks(tensors):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, tensors)
    for theirs in everyones:
        torch.testing.assert_close(theirs, tensors, rtol=0, atol=0, equal_nan=True)


def gives_the_mean_to_within_its_rounding(job, compress):
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        model, optimizer = start(job, dtype=dtype, compress=compress)
        model(terms(job.rank, job.device, dtype=dtype)).backward()
        found = gradients(model)
        for gradient, *by_rank in zip(
            found, *(terms(rank, dtype=dtype) for rank in range(job.world_size)), strict=True
        ):
            assert gradient.dtype == dtype
            assert_rounded_mean(gradient, by_rank, compress)
        before = weights(model)
        optimizer.step()
        after = weights(model)
        assert_alike_on_all_ranks([found, after])
        for gradient, old, new in zip(found, before.values(), after.values(), strict=True):
            error = (new.float() - old.add(gradient, alpha=-0.25).float()).abs()
            slack = 2 * torch.finfo(dtype).eps * (old.abs() + gradient.abs()).float()
            rounds = job.setting.shard and dtype == torch.float32 and len(old) > MOST_EXACT
            assert (error <= slack + rounds * 0.25 * step_of(gradient, compress)).all()
        model.close()


def keeps_zeros_and_overflows(job, compress):
    model, optimizer = start(job, torch.optim.Adam, compress=compress)
    with torch.no_grad():
        model.module.weights[4][5] = -torch.inf  # as in a mask
    before, inputs = weights(model), terms(job.rank, job.device)
    for x in inputs:
        x[1::2] = 0
    inputs[5] *= 1e-38
    model(inputs).backward()
    optimizer.step()
    for old, new in zip(before.values(), weights(model).values(), strict=True):
        assert torch.equal(old[1::2], new[1::2])
        assert torch.equal(old.isfinite(), new.isfinite())
    optimizer.zero_grad()
    if job.rank == 1:
        inputs[3][-1], inputs[4][70], inputs[5][640] = torch.inf, -torch.inf, torch.nan
    model(inputs).backward()
    found = gradients(model)
    assert found[3][-1] == torch.inf and found[4][70] == -torch.inf and found[5][640].isnan()
    assert [int((~g.isfinite()).sum()) for g in found] == [0, 0, 0, 1, BLOCK, BLOCK]
    model.close()


def averages_weights_that_some_ranks_leave_unused(job, compress):
    model, _ = start(job, compress=compress, bucket_cap_mb=1)
    by_rank = [terms(rank, job.device) for rank in range(job.world_size)]
    for inputs in by_rank:
        inputs[3] = None
    by_rank[0][4] = None
    model(by_rank[job.rank]).backward()
    found = gradients(model)
    assert found[3] is None
    by_rank[0][4] = torch.zeros_like(by_rank[1][4])
    assert_rounded_mean(found[4], [inputs[4] for inputs in by_rank], compress)
    assert_alike_on_all_ranks(found)
    model.close()


def rounds_accumulated_passes_once(job, compress):
    model, optimizer = start(job, compress=compress)
    first, second = (terms(job.rank, job.device, seed) for seed in (0, 1))
    model([a + b for a, b in zip(first, second, strict=True)]).backward()
    expected = gradients(model)
    optimizer.zero_grad()
    with model.no_sync():
        model(first).backward()
    model(second).backward()
    assert_close(gradients(model), expected, tolerance=0)
    model(first).backward()  # and this adds to a mean
    totals = [expected[5] + terms(rank)[5] for rank in range(job.world_size)]
    bound = 3 * step_of(torch.stack([*totals, expected[5]]).abs().amax(0), compress)
    assert ((gradients(model)[5] - torch.stack(totals).mean(0)).abs() <= 2 * bound).all()
    model.close()


def trains_a_small_coordinate_at_its_own_rate(job, compress):
    """The gradient is the same in every step, and its small part is a twentieth of a code."""
    model, optimizer = start(job, sizes=[8192], compress=compress)
    small = 0.05 / STEPS[compress]
    gradient = torch.full([8192], small, device=job.device)
    gradient[::BLOCK] = 1
    (before,) = weights(model).values()
    for _ in range(steps := 40):
        optimizer.zero_grad()
        model([gradient]).backward()
        optimizer.step()
    (after,) = weights(model).values()
    moved = ((before - after) / (0.25 * steps))[gradient.cpu() < 1]
    assert moved.mean() == pytest.approx(small, rel=0.05)
    assert (moved > 0.1 * small).float().mean() > 0.8  # 1 - 0.95^40 is 0.87
    model.close()


def train(job, model, optimizer, steps, clips=True):
    for step in steps:
        optimizer.zero_grad()
        model(terms(job.rank, job.device, step)).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return weights(model)


def resumes_with_the_same_bits(job, compress):
    """As frameworks do it: the wrapper meets the optimizer only when that first steps."""
    for make in (torch.optim.AdamW, torch.optim.NAdam):
        for mode in (compress, "bf16")[: 1 + (compress == "int8")]:
            options = {"compress": mode, "shard": job.setting.shard and "all"}
            late = Job(job.rank, job.world_size, job.setting, options=job.options | options)

            def begin(late=late, make=make):
                module = Weighted().to(job.device)
                return late.wrap(module, None), make(module.parameters(), lr=0.1)

            model, optimizer = begin()
            train(job, model, optimizer, range(2))
            saved = copy.deepcopy([model.module.state_dict(), optimizer.state_dict()])
            expected = train(job, model, optimizer, range(2, 4))
            model.close()
            model, optimizer = begin()
            model.module.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            assert_close(train(job, model, optimizer, range(2, 4)), expected, tolerance=0)
            assert_alike_on_all_ranks(expected)
            model.close()


def gives_the_same_bits_on_any_schedule(job, compress):
    results = []
    schedules = [{}, {"overlap": "none", "bucket_cap_mb": 25}]
    if job.setting.shard:
        schedules += [{"overlap": "forward"}, {"overlap": "update"}]
    else:
        schedules += [{"gradient_as_bucket_view": True}]
    for options in schedules:
        model, optimizer = start(job, torch.optim.Adam, compress=compress, **options)
        results.append(train(job, model, optimizer, range(3), clips=False))
        model.close()
    for result in results:
        assert_close(result, results[0], tolerance=0)
    return results[0]


def follows_an_optimizer_that_has_no_kernel(job, compress):
    shard = job.setting.shard and "all"
    model, optimizer = start(job, torch.optim.Adagrad, compress=compress, shard=shard)
    before = weights(model)
    model(terms(job.rank, job.device)).backward()
    signs = [gradient.sign() * (gradient.abs() > 1e-6) for gradient in gradients(model)]
    optimizer.step()  # its first step is the rate times the sign
    for sign, old, new in zip(signs, before.values(), weights(model).values(), strict=True):
        error = (new - old + 0.25 * sign).abs()[sign != 0]
        assert error.max() <= 1e-4 + bool(shard) * 0.25 * 1.01 / STEPS[compress]
    assert_alike_on_all_ranks(weights(model))
    model.close()


def orders_two_models_of_which_one_rank_uses_less(job, compress):
    for groups in ([None, None], [dist.new_group(), dist.new_group()]):
        options = {"sizes": [9000] * 4, "compress": compress, "bucket_cap_mb": 0.01}
        pairs = [start(job, process_group=group, **options) for group in groups]
        for lacking, which in itertools.product(range(2), repeat=2):
            by_rank = [
                [terms(r, job.device, m, options["sizes"]) for r in range(2)] for m in (0, 1)
            ]
            by_rank[which][lacking][0] = None
            for _, optimizer in pairs:
                optimizer.zero_grad()
            sum(pairs[m][0](by_rank[m][job.rank]) for m in (0, 1)).backward()
            for (model, _), inputs in zip(pairs, by_rank, strict=True):
                assert_rounded_mean(gradients(model)[1], [ours[1] for ours in inputs], compress)
        for model, _ in pairs:
            model.close()


def averages_the_change_over_a_period(job, compress):
    """The weights are a thousand times their change, so encoding them would round far more."""
    if job.setting.shard:
        return
    model, optimizer = start(job, compress=compress, averaging=fastdp.Averaging(every=2))
    for period in range(2):
        before = weights(model)
        for _ in range(2):
            optimizer.zero_grad()
            model([x / 1024 for x in terms(job.rank, job.device, period)]).backward()
            optimizer.step()
        after = weights(model)
        assert_alike_on_all_ranks(after)
        by_rank = zip(*(terms(rank, seed=period) for rank in range(job.world_size)), strict=True)
        for old, new, ours in zip(before.values(), after.values(), by_rank, strict=True):
            error = ((old - new) * 2048 - torch.stack(ours).mean(0)).abs()
            bound = 2.2 * step_of(torch.stack(ours).abs().amax(0), compress)
            assert (error <= 2e-3 + bound * (len(old) > MOST_EXACT)).all()
            assert (error.max() > 2e-3) == (len(old) > MOST_EXACT)
    model.close()


SCRIPTS = [
    orders_two_models_of_which_one_rank_uses_less,
    averages_the_change_over_a_period,
    gives_the_mean_to_within_its_rounding,
    keeps_zeros_and_overflows,
    averages_weights_that_some_ranks_leave_unused,
    rounds_accumulated_passes_once,
    trains_a_small_coordinate_at_its_own_rate,
    resumes_with_the_same_bits,
    gives_the_same_bits_on_any_schedule,
    follows_an_optimizer_that_has_no_kernel,
]


def run_scripts(job):
    return {(s.__name__, c): s(job, c) for s in SCRIPTS for c in STEPS}


@functools.cache
def outcomes(setting):
    return run_fused(run_scripts, setting)[0]


@settings()
@pytest.mark.cuda_core
@pytest.mark.xdist_group("codec")
def test_the_codec_keeps_its_promises_with_the_bits_of_every_other_transport(setting):
    assert_close(outcomes(setting), outcomes(Setting("cpu", "peer", setting.shard)), tolerance=0)


def relative_error(rank, world_size, sizes=(1_200_001, 5000), shard=False, overlap=None):
    """Of the mean of noisy copies of one gradient. Then it steps, and checks the replicas."""
    job = Job(rank, world_size, Setting("cpu", "gloo", shard))
    model, optimizer = start(job, sizes=sizes, compress="int4", overlap=overlap)
    signal = terms(99, sizes=sizes)
    ours = [a + b for a, b in zip(signal, terms(rank, sizes=sizes), strict=True)]
    by_rank = [torch.empty_like(ours[0]) for _ in range(world_size)]
    dist.all_gather(by_rank, ours[0])
    model([ours[0], None if rank == 0 else ours[1]]).backward()
    found = gradients(model)
    assert_rounded_mean(found[0], by_rank, "int4")
    optimizer.step()
    assert_alike_on_all_ranks([found[1], [w[::97].clone() for w in weights(model).values()]])
    model.close()
    mean = torch.stack(by_rank).mean(0)
    return float((found[0] - mean).norm() / mean.norm())


def test_the_error_does_not_grow_with_the_ranks():
    two, five = (run(relative_error, ranks)[0] for ranks in (2, 5))
    assert five < two < 0.2


def on_two_machines(rank, world_size):
    errors = [relative_error(rank, world_size, shard=True, overlap=o) for o in (None, "forward")]
    errors.append(relative_error(rank, world_size))
    job = Job(rank, world_size, Setting("cpu", "gloo", False))
    model, _ = start(job, sizes=[2_000_000], compress="int8")
    inputs = terms(rank, sizes=[2_000_000])
    dist.barrier()
    before = network.bytes_sent()
    dist.barrier()
    model(inputs).backward()
    dist.barrier()
    return errors, (network.bytes_sent() - before) / 2_000_000


def test_a_machine_sends_what_one_rank_would():
    try:
        with network.limited_link("10gbit", ranks_per_host=2) as link:
            results = run(on_two_machines, 4, enter=link.enter)
    except network.NoNamespacesError as error:
        pytest.skip(f"needs network namespaces: {error}")
    for errors, bytes_per_element in results:
        assert max(errors) < 0.2
        assert 66 / 64 < bytes_per_element < 1.15


def notices(rank, world_size):
    lines = []
    logging.getLogger("fastdp").addFilter(lambda record: lines.append(record.getMessage()))
    job = Job(rank, world_size, Setting("cpu", "gloo", False))
    start(job, sizes=[100, 200], compress="int8")
    start(job, compress="int8")[0].register_comm_hook(None, default_hooks.bf16_compress_hook)
    model, _ = start(job, compress="int4")
    model.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
    model(terms(rank)).backward()
    assert model.stats()["compress"] is None
    with pytest.raises(fastdp.FastdpError, match="'int8', 'int4'"):
        start(job, compress="int2")
    return "\n".join(lines)


def test_a_loss_of_compression_is_told():
    said, _ = run(notices, 2)
    assert "applies to only 0% of the gradients" in said
    assert 'comm hook replaces compress="int8"' in said
    assert 'compress="int4" is off, because it has the comm hook powerSGD_hook' in said
