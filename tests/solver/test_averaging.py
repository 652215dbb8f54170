"""Solver under parameter averaging: where periods end, what is reported, and resuming."""

import os
import signal

import pytest
import torch

from fastdp import Averaging, FastdpError, Solver, SolverConfig
from fastdp.parallel.peers import Peers
from fastdp.solver.checkpoint import archive
from tests.ranks import run
from tests.solver import nets
from tests.solver.commands import train_as_rank, transports

SGD = 'base_lr: 0.05 momentum: 0.9 lr_policy: "fixed" '

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def by_hand(ends):
    """Two ranks of Caffe's SGD. Returns the weights, and each iteration's mean loss."""
    ranks = [nets.golden(rank, 2) for rank in range(2)]
    optimizers = [torch.optim.SGD(net.model.parameters(), 0.05, 0.9) for net in ranks]
    means = []
    for step in range(ends[-1]):
        losses = [net.loss(net.model, net.train[step % len(net.train)]) for net in ranks]
        sum(losses).backward()
        means.append(sum(losses).item() / 2)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        pairs = zip(*(net.model.parameters() for net in ranks), strict=True)
        for pair in pairs if step + 1 in ends else ():
            histories = [o.state[p]["momentum_buffer"] for o, p in zip(optimizers, pair)]  # noqa: B905
            for first, second in (histories, [p.data for p in pair]):
                second.copy_(first.add_(second).div_(2))
    return ranks[0].model.state_dict(), means


def solve(rank, world_size, folder, transport):
    text = "max_iter: 19 test_interval: 6 test_iter: 2 snapshot: 13 display: 5 average_loss: 3 "
    config = SolverConfig.from_text(SGD + text + "snapshot_after_train: false")
    net = nets.golden(rank, world_size)
    net.tests = [net.train]
    solver = Solver(config, net, folder, transport=transport, averaging=Averaging(4))
    solver.solve()
    return nets.weights(solver), solver.loss


@transports
def test_tests_snapshots_and_the_end_close_a_period(tmp_path, transport):
    first, second = run(solve, 2, tmp_path, transport)
    nets.assert_identical(first, second)
    weights, losses = by_hand(ends=[4, 6, 10, 12, 13, 17, 18, 19])
    torch.testing.assert_close(first, (weights, losses[-1]), rtol=1e-5, atol=1e-6)
    saved = archive.read(tmp_path / "solver_iter_13.safetensors")["model"]
    torch.testing.assert_close(saved, dict(by_hand(ends=[4, 6, 10, 12, 13])[0]))
    lines = (tmp_path / "train.log").read_text().splitlines()
    logged = [float(line.split("loss = ")[1]) for line in lines if "iters), loss" in line]
    expected = [losses[0], *(sum(losses[i - 2 : i + 1]) / 3 for i in (5, 10, 15))]
    assert logged == pytest.approx(expected, rel=1e-4)


def test_command(tmp_path):
    run(train_as_rank, 2, tmp_path, "peer", SGD + "max_iter: 7", ["--average-every", "3"])
    saved = archive.read(tmp_path / "solver_iter_7.safetensors")["model"]
    torch.testing.assert_close(saved, dict(by_hand(ends=[3, 6, 7])[0]))


def count_messages(rank, world_size):
    config, net = SolverConfig.from_text(SGD), nets.golden(rank, world_size)
    solver = Solver(config, net, transport="gloo", averaging=Averaging(8))
    talked, all_gather = set(), Peers.all_gather
    Peers.all_gather = lambda *arguments: (talked.add(solver.iter), all_gather(*arguments))[1]
    solver.step(20)
    assert talked == {0, 7, 15, 19}
    assert solver.loss == pytest.approx(by_hand(ends=[8, 16, 20])[1][-1], rel=1e-5)


def test_ranks_do_not_talk_in_the_middle_of_a_period():
    run(count_messages, 2)


def resumed_runs(rank, world_size, folder, transport, dtype):
    def start(state):
        torch.manual_seed(0)
        text = 'type: "Adam" max_iter: 11 display: 1 random_seed: 3 snapshot_after_train: false'
        config, net = SolverConfig.from_text(SGD + text), nets.noisy(rank, dtype)
        return Solver(config, net, folder, transport=transport, averaging=Averaging(4, state))

    for state in ("average", "keep", "reset"):
        undisturbed = start(state)
        undisturbed.solve()

        stopped = start(state)

        class Interrupt:
            def on_start(self, solver=stopped):
                if (rank, solver.iter) == (1, 5):
                    os.kill(os.getpid(), signal.SIGTERM)

        stopped.add_callback(Interrupt())
        stopped.solve()
        assert stopped.iter == 8

        resumed = start(state)
        resumed.step(2)
        resumed.restore(folder / "solver_iter_8.safetensors")
        resumed.solve()
        nets.assert_identical(nets.weights(resumed), nets.weights(undisturbed))

    # Histories that differ by rank are not for a run that needs them alike.
    kept = start("keep")
    kept.step(3)
    synchronous = Solver(kept._config, nets.noisy(rank, dtype), transport=transport, shard=False)
    synchronous.restore(kept.snapshot())
    synchronous.step(2)
    return nets.weights(synchronous)


@pytest.mark.parametrize(
    ("transport", "dtype"), [("peer", torch.bfloat16), ("gloo", torch.float32)]
)
def test_stopping_and_resuming_changes_no_bit(tmp_path, transport, dtype):
    first, *others = run(resumed_runs, 3, tmp_path, transport, dtype)
    nets.assert_identical(others, [first] * 2)


def failures(rank, world_size, folder):
    def start(state="average", **changes):
        config, net = SolverConfig.from_text(SGD), nets.golden(rank, world_size, **changes)
        return Solver(config, net, folder, averaging=Averaging(4, state), timeout=60)

    def loss(model, batch):
        return nets.squared_error(model, batch) + (torch.inf if rank and solver.iter == 5 else 0)

    solver = start(loss=loss)
    with pytest.raises(FastdpError, match="finite at iteration 5: inf on rank 1"):
        solver.step(20)
    assert solver.iter == 7

    solver = start("reset")
    solver.step(1)
    solver.net.model.ip1.bias.data[0] = torch.nan
    with pytest.raises(FastdpError, match=r"ip1\.bias are no longer finite"):
        solver.snapshot()

    solver = start()
    solver.step(1)
    with pytest.raises(FastdpError, match="out of step"):
        solver.test() if rank else solver.step(1)


def test_failures_reach_every_rank(tmp_path):
    run(failures, 2, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["stats.jsonl", "train.log"]
