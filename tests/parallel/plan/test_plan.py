"""Seeded properties of the bucket and shard plan."""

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
        (pick.choice(counts), pick.choice(list(SIZES)), pick.choice(ROLES), pick.randint(0, 3))
        for _ in range(pick.randint(0, 20))
    ]
    ranks, cap = pick.choice([1, 2, 3, 4, 7, 64]), pick.choice([1, 1000, 2**20, 2**40])
    master = pick.random() < 0.5
    plan = _C.Plan([_C.ParameterSpec("p", *spec) for spec in specs], ranks, cap, master)
    return specs, ranks, cap, master, plan


def assert_apart(extents, total):
    extents = sorted(extents)
    assert all(start % 256 == 0 and start + size <= total for start, size in extents)
    assert all(a + size <= b for (a, size), (b, _) in pairwise(extents))


CASES = [random_case(seed) for seed in range(300)]


def test_each_element_has_exactly_one_owner():
    for specs, ranks, _, _, plan in CASES:
        buckets = plan.buckets
        for (count, dtype, role, _), placement in zip(specs, plan.placements, strict=True):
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
    for specs, ranks, _, master, plan in CASES:
        placements, gradients, weights, states = plan.placements, [], [], []
        for bucket in plan.buckets:
            size = SIZES[bucket.dtype]
            assert bucket.count == bucket.shard_count * ranks > 0
            inside = [(placements[i].offset * size, specs[i][0] * size) for i in bucket.parameters]
            assert_apart(inside, bucket.count * size)
            gradients.append((bucket.gradient_offset, bucket.count * size))
            if bucket.sharded:
                most = max(specs[i][3] for i in bucket.parameters)
                assert bucket.planes == most + (master and size == 2)
                assert bucket.plane_bytes == bucket.shard_count * (4 if master else size)
                weights.append((bucket.weight_offset, bucket.count * size))
                states.append((bucket.state_offset, bucket.planes * bucket.plane_bytes))
        assert_apart(gradients, plan.gradient_bytes)
        assert_apart(weights, plan.weight_bytes)
        assert_apart(states, plan.state_bytes)


def test_buckets_close_at_the_cap_and_leave_in_backward_order():
    for specs, _, cap, _, plan in CASES:
        last = [min(bucket.parameters) for bucket in plan.buckets]
        assert last == sorted(last, reverse=True)
        for bucket in plan.buckets:
            assert sum(specs[i][0] for i in bucket.parameters[:-1]) * SIZES[bucket.dtype] < cap


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_state_shrinks_with_the_number_of_ranks(ranks):
    specs = [_C.ParameterSpec("p", 10**6, _C.DType.FLOAT32, _C.Role.SHARDED, 2)] * 10
    assert _C.Plan(specs, ranks, 2**20, True).state_bytes == pytest.approx(8e7 / ranks, rel=1e-3)
