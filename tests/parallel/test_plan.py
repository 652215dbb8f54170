"""Seeded properties of the bucket and shard plan."""

import functools
import random
from itertools import pairwise

import pytest

from fastdp import _C

SIZES = {_C.DType.FLOAT32: 4, _C.DType.BFLOAT16: 2, _C.DType.FLOAT16: 2}
ROLES = [_C.Role.SHARDED] * 3 + [_C.Role.REPLICATED, _C.Role.WATCHED, _C.Role.LOCAL]


def random_case(seed):
    pick = random.Random(seed)
    counts = [0, 1, 2, 63, 64, 65, 1000, 99_991, 2**31 + 5, 2**33 + 1]
    specs = [
        (pick.choice(counts), pick.choice(list(SIZES)), pick.choice(ROLES))
        for _ in range(pick.randint(0, 20))
    ]
    ranks, cap = pick.choice([1, 2, 3, 4, 7, 64]), pick.choice([1, 1000, 2**20, 2**40])
    plan = _C.Plan([_C.ParameterSpec("p", *spec) for spec in specs], ranks, cap)
    return specs, ranks, cap, plan


def assert_apart(extents, total):
    extents = sorted(extents)
    assert all(start % 256 == 0 and start + size <= total for start, size in extents)
    assert all(a + size <= b for (a, size), (b, _) in pairwise(extents))


CASES = [random_case(seed) for seed in range(300)]


def whole_tensor_plan(seed):
    pick = random.Random(seed)
    sides = [0, 1, 7, 64, 256, 4096]
    shapes = [(pick.choice(sides), pick.choice(sides)) for _ in range(pick.randint(1, 60))]
    ranks, cap = pick.choice([2, 3, 8]), pick.choice([1, 2**20, 2**40])
    return [a * b for a, b in shapes], ranks, plan_of_matrices(shapes, ranks, cap)


def plan_of_matrices(shapes, ranks, cap):
    spec = functools.partial(_C.ParameterSpec, "p", dtype=_C.DType.FLOAT32, role=_C.Role.SHARDED)
    specs = [spec(a * b, optimizer=0, cost=a * b * min(a, b)) for a, b in shapes]
    return _C.Plan(specs, ranks, cap)


def test_whole_tensors_have_one_owner_within_its_share_and_little_padding():
    for counts, ranks, plan in map(whole_tensor_plan, range(300)):
        buckets, placements = plan.buckets, plan.placements
        held, padded = [0] * ranks, [0] * ranks
        for count, placement in zip(counts, placements, strict=True):
            pieces = [(piece.owner, piece.count) for piece in placement.pieces]
            assert pieces == [(placement.owner, count)] * (count > 0)
            held[placement.owner] += count
            padded[placement.owner] += -(-count // 64) * 64
        for bucket in buckets:
            inside = [(placements[i].offset * 4, counts[i] * 4) for i in bucket.parameters]
            assert_apart(inside, bucket.count * 4)
        assert max(held) <= sum(counts) / ranks + max(counts)
        assert sum(b.shard_count for b in buckets) <= max(padded) * 9 / 8 + 64 * len(buckets)


def test_whole_tensors_are_balanced_by_cost_and_equal_layers_need_no_padding():
    plan = plan_of_matrices([(64, 64), (64, 64), (4, 1024), (4, 1024)], 2, 1)
    owners = [placement.owner for placement in plan.placements]
    assert {*owners[:2]} == {*owners[2:]} == {0, 1}
    plan = plan_of_matrices([(256, 256)] * 6, 2, 1)
    assert (len(plan.buckets), plan.shard_bytes) == (3, 3 * 256 * 256 * 4)


def test_each_element_has_exactly_one_owner():
    for specs, ranks, _, plan in CASES:
        buckets = plan.buckets
        for (count, dtype, role), placement in zip(specs, plan.placements, strict=True):
            if role in (_C.Role.WATCHED, _C.Role.LOCAL):
                assert placement.bucket == -1 and not placement.pieces
                continue
            bucket, covered = buckets[placement.bucket], 0
            assert (bucket.dtype, bucket.sharded) == (dtype, role == _C.Role.SHARDED)
            for piece in placement.pieces:
                assert piece.in_parameter == covered and piece.count > 0 and piece.owner < ranks
                assert piece.in_shard + piece.count <= bucket.shard_count
                assert piece.in_shard * SIZES[dtype] % 256 == 0
                at = piece.owner * bucket.shard_count + piece.in_shard
                assert at == placement.offset + covered
                covered += piece.count
            assert covered == count


def test_nothing_overlaps_and_everything_is_aligned():
    for specs, ranks, _, plan in CASES:
        placements, arena, shard = plan.placements, [], []
        for bucket in plan.buckets:
            size = SIZES[bucket.dtype]
            assert bucket.count == bucket.shard_count * ranks > 0
            inside = [(placements[i].offset * size, specs[i][0] * size) for i in bucket.parameters]
            assert_apart(inside, bucket.count * size)
            count = bucket.shard_count if bucket.sharded else bucket.count
            (shard if bucket.sharded else arena).append((bucket.gradient_offset, count * size))
        assert_apart(arena, plan.arena_bytes)
        assert_apart(shard, plan.shard_bytes)


def test_buckets_close_at_the_cap_and_leave_in_backward_order():
    for specs, _, cap, plan in CASES:
        last = [min(bucket.parameters) for bucket in plan.buckets]
        assert last == sorted(last, reverse=True)
        for bucket in plan.buckets:
            assert sum(specs[i][0] for i in bucket.parameters[:-1]) * SIZES[bucket.dtype] < cap


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_a_shard_shrinks_with_the_number_of_ranks(ranks):
    specs = [_C.ParameterSpec("p", 10**6, _C.DType.FLOAT32, _C.Role.SHARDED)] * 10
    assert _C.Plan(specs, ranks, 2**20).shard_bytes == pytest.approx(4e7 / ranks, rel=1e-3)
