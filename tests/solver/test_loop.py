"""The loop's order of events, its log, its tests and its errors."""

import copy
import io
import math
import os
import re
import signal
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import fastdp
from fastdp import FastdpError, Net, Solver, SolverConfig
from fastdp.solver import signals
from fastdp.solver.layers import Layers
from tests.ranks import run
from tests.solver import nets

CASE = "sgd_step_momentum"
FIXED = 'base_lr: 0.1 lr_policy: "fixed" '

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def make(text, net=None, **options):
    return Solver(SolverConfig.from_text(FIXED + text), net or nets.golden(), **options)


def logged(folder):
    lines = (folder / "train.log").read_text().splitlines()
    assert all(re.match(r"[IWE]\d{4} \d\d:\d\d:\d\d\.\d{6} +\d+ fastdp\] ", x) for x in lines)
    return [line.partition("] ")[2] for line in lines]


def events(folder):
    """The log in short: t4 is a test at iteration 4, l4 a loss line, s4 a snapshot."""
    patterns = {
        "t": r"Iteration (\d+), Testing",
        "l": r"Iteration (\d+).* loss =",
        "s": r"_(\d+)\.s",
    }
    return " ".join(
        letter + match[1]
        for line in logged(folder)
        for letter, pattern in patterns.items()
        if (match := re.search(pattern, line))
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("max_iter: 6", "t0 l0 l2 t3 s4 l4 s6 l6 t6"),
        ("max_iter: 4", "t0 l0 l2 t3 s4 l4"),
        ("max_iter: 5 test_initialization: false", "l0 l2 t3 s4 l4 s5"),
        ("max_iter: 5 snapshot_after_train: false", "t0 l0 l2 t3 s4 l4"),
    ],
)
def test_solve_has_caffes_timing(tmp_path, text, expected):
    net = nets.golden(tests=[nets.golden().train])
    text += " display: 2 test_interval: 3 test_iter: 1 snapshot: 4"
    make(text, net, run_dir=tmp_path).solve()
    assert events(tmp_path) == expected
    written = {f"s{path.stem.rpartition('_')[2]}" for path in tmp_path.glob("*.safetensors")}
    assert written == {event for event in expected.split() if event[0] == "s"}


def test_step_has_no_closing_events_and_passes_max_iter(tmp_path):
    net = nets.golden(tests=[nets.golden().train])
    solver = make("max_iter: 2 display: 3 test_interval: 3 test_iter: 1", net, run_dir=tmp_path)
    assert math.isnan(solver.loss)
    solver.step(3)
    assert (solver.iter, events(tmp_path)) == (3, "t0 l0")
    solver.close()


def test_average_loss_restarts_with_each_step(tmp_path):
    solver = nets.golden_solver(CASE, extra="display: 1 average_loss: 3", run_dir=tmp_path)
    solver.step(5)
    solver.step(2)
    solver.close()
    text = "\n".join(logged(tmp_path))
    shown = re.findall(r"Iteration \d+ \(\S+ iter/s, \S+s/1 iters\), loss = (\S+)", text)
    losses = nets.CASES[CASE]["loss"]
    windows = [losses[a:b] for a, b in [(0, 1), (0, 2), (0, 3), (1, 4), (2, 5), (5, 6), (5, 7)]]
    assert list(map(float, shown)) == pytest.approx([sum(w) / len(w) for w in windows], rel=1e-5)
    assert f"    Train net output #0: loss = {losses[6]:g} (* 1 = {losses[6]:g} loss)" in text
    assert "Iteration 6, lr = 0.1" in text


def test_terminal_gets_a_bar_and_the_log_does_not(tmp_path, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    solver = make("display: 2", run_dir=tmp_path)
    solver.step(5)
    solver.close()
    assert re.search(r"0/5 \[00:00<\?, \?iter/s", terminal.getvalue())
    assert "Iteration 4, lr = 0.1" in terminal.getvalue()
    assert "0/5" not in "".join(logged(tmp_path))


def test_names_stay_text_in_the_log(tmp_path):
    def loss(model, batch):
        return {"loss": nets.squared_error(model, batch), "%s{}\n\x1b[2J": 1}

    solver = make("display: 1", nets.golden(loss=loss), run_dir=tmp_path)
    solver.step(1)
    solver.close()
    assert r"    Train net output #1: %s{}\n\x1b[2J = 1" in logged(tmp_path)


def test_callbacks_come_before_the_passes_and_before_the_update():
    solver, seen = nets.golden_solver(CASE), []
    bias = solver.net.model.ip2.bias
    start = bias.detach().clone()

    def gradients_ready():
        seen.append(("ready", solver.iter, torch.equal(bias, start)))
        bias.grad.zero_()

    solver.add_callback(types.SimpleNamespace(on_start=lambda: seen.append(("start", solver.iter))))
    solver.add_callback(types.SimpleNamespace(on_gradients_ready=gradients_ready))
    solver.step(2)
    assert seen == [("start", 0), ("ready", 0, True), ("start", 1), ("ready", 1, False)]
    assert bias[2] == 0  # it began at 0, so not even decay moves it


def spread_tests(rank, world_size):
    seen = []

    def loss(model, number):
        seen.append(number)
        return {"loss": model.weight.sum() * 0, "number": number, "training": model.training}

    tests = [range(rank, 100, world_size), [10 * rank], [7]]
    solver = make("test_iter: [7, 6, 1]", Net(nn.Linear(1, 1), loss, [0], tests))
    return solver.test(), solver.test(), len(seen), solver.net.model.training


def test_test_iter_passes_are_spread_over_the_ranks():
    expected = [{"loss": 0, "number": mean, "training": 0} for mean in (3, 10, 7)]
    assert run(spread_tests, 3) == [(expected, expected, 2 * count, True) for count in (6, 4, 4)]


def test_without_test_iter_a_test_is_the_whole_set():
    net = nets.golden(tests=[nets.golden().train])
    mean = sum(nets.squared_error(net.model, batch).item() for batch in net.train) / 13
    assert make("", net).test() == [{"loss": pytest.approx(mean)}]


def test_tests_and_the_closing_loss_leave_no_trace_on_training():
    def train(text, halt):
        torch.manual_seed(0)
        solver = make(f"random_seed: 3 max_iter: 6 test_iter: 2 {text}", nets.noisy(0))
        solver.net.model[2].eval()
        solver.solve() if halt else solver.step(6)
        solver.step(3)
        assert not solver.net.model[2].training
        return nets.weights(solver)

    nets.assert_identical(train("test_interval: 2 display: 3", True), train("", False))


def seeded(rank, world_size, path):
    Solver(SolverConfig(base_lr=1, lr_policy="fixed", random_seed=5, net=path))
    return torch.rand(3), sys.modules["seeded_net"].DRAWN


def test_random_seed_is_offset_by_rank_and_set_before_the_net_file_runs(tmp_path):
    (tmp_path / "seeded_net.py").write_text(
        "import torch\nfrom tests.solver.nets import golden as net\nDRAWN = torch.rand(3)\n"
    )
    for rank, draws in enumerate(run(seeded, 2, tmp_path / "seeded_net.py")):
        expected = torch.rand(3, generator=torch.Generator().manual_seed(5 + rank))
        nets.assert_identical(draws, (expected, expected))


def overlaps(rank, world_size):
    found = []
    for value in ("true", "false"):
        solver = nets.golden_solver(CASE, rank, world_size, f"layer_wise_reduce: {value}")
        solver.step(20)
        nets.assert_as_in_caffe(nets.weights(solver), CASE)
        found.append(solver._trainer.fused.stats()["overlap"])
        solver.close()
    return found


def test_layer_wise_reduce_chooses_the_overlap():
    assert run(overlaps, 2) == [["reduce", "none"]] * 2


def diverge(rank, world_size, folder):
    net = nets.golden(rank, world_size)
    if rank == 1:
        net.train[5]["y"][0, 0] = math.inf
    solver = make("max_iter: 20 snapshot: 2", net, run_dir=folder)
    with pytest.raises(FastdpError, match=r"iteration 5: inf on rank 1\. .*solver_iter_4"):
        solver.solve()
    assert all(value.isfinite().all() for value in nets.weights(solver).values())
    solver.restore(folder / "solver_iter_4.safetensors")
    solver.step(1)


def test_loss_that_is_not_finite_stops_every_rank(tmp_path):
    run(diverge, 2, tmp_path)
    assert events(tmp_path).startswith("s2 s4 ")
    assert sorted(os.listdir(tmp_path))[:-2] == [f"solver_iter_{i}.safetensors" for i in (2, 4)]


def test_snapshot_whose_weights_overflow_the_loss_is_not_called_good():
    solver = Solver(SolverConfig(base_lr=1e30, lr_policy="fixed", snapshot=1), nets.golden())
    solver.snapshot()
    with pytest.raises(FastdpError, match=r"iteration 1: inf .* good snapshot is solver_iter_0"):
        solver.step(2)


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    # The loss is 0, and its gradient infinite.
    net = Net(nn.Linear(1, 1), lambda model, _: (model.bias - model.bias.detach()).sqrt(), [0])
    with pytest.raises(FastdpError, match="bias are no longer finite"):
        make("snapshot: 1", net).step(1)
    assert not os.listdir(tmp_path)


def signalled(rank, world_size, folder):
    results = {}
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "testing"):
        number = getattr(signal, name, signal.SIGINT)
        before = signal.getsignal(number)

        def loss(model, batch, name=name, number=number):
            when = (4, False) if name == "testing" else (2, True)
            if rank == 1 and (solver.iter, model.training) == when:  # noqa: B023
                signal.raise_signal(number)
            return nets.squared_error(model, batch)

        net = nets.golden(rank, world_size, loss=loss, tests=[nets.golden().train])
        text = "max_iter: 6 snapshot_after_train: false test_iter: 9 test_interval: 4"
        solver = make(text, net, run_dir=folder / name)
        solver.solve()
        assert signal.getsignal(number) == before
        results[name] = solver.iter, [path.name for path in (folder / name).glob("*.safetensors")]
    return results


def test_signal_to_one_rank_is_answered_by_all_at_one_iteration(tmp_path):
    expected = {
        "SIGINT": (3, ["solver_iter_3.safetensors"]),
        "SIGTERM": (3, ["solver_iter_3.safetensors"]),
        "SIGHUP": (6, ["solver_iter_3.safetensors"]),
        "testing": (4, ["solver_iter_4.safetensors"]),
    }
    assert run(signalled, 2, tmp_path) == [expected] * 2


def test_second_sigint_interrupts_unless_it_is_an_echo_of_the_first(monkeypatch):
    clock = iter([100, 100.1, 105])
    monkeypatch.setattr(signals, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    requests = signals.Requests()
    with requests.listening():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert requests.stop
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def signalled_as_a_group(rank, world_size, folder):
    def loss(model, batch):
        if solver.iter == 2:
            os.killpg(os.getpid(), signal.SIGTERM)
        return nets.squared_error(model, batch)

    os.setpgid(0, 0)
    batches = nets.golden().train
    train = DataLoader(batches, None, num_workers=1, multiprocessing_context="fork")
    solver = make("max_iter: 9 iter_size: 5", nets.golden(loss=loss, train=train), run_dir=folder)
    solver.solve()


def test_sigterm_to_the_process_group_spares_the_loaders_workers(tmp_path):
    run(signalled_as_a_group, 1, tmp_path)
    assert events(tmp_path) == "s3"


def disagree(rank, world_size):
    with pytest.raises(FastdpError, match="iter_size is 1 on rank 0 and 2 on rank 1"):
        make(f"iter_size: {rank + 1}")
    solver = make("", timeout=30)
    with pytest.raises(FastdpError, match=r"rank 0 is at snapshot .* and rank 1 at step"):
        solver.step(1) if rank else solver.snapshot()
    solver.step(1)
    if rank == 0:
        with pytest.raises(FastdpError, match="rank 1 has exited"):
            solver.snapshot()


def test_ranks_that_disagree_get_an_error():
    run(disagree, 2)


def per_row(model, batch):
    return model(batch["x"])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Solver(SolverConfig(), nets.golden()), "lr_policy is not set"),
        (lambda: Solver("solver.prototxt"), "SolverConfig.from_file"),
        (lambda: Solver(SolverConfig(), nn.Linear(1, 1)), r"Pass fastdp\.Net"),
        (lambda: Solver(SolverConfig(net="lenet.prototxt")), 'net: "lenet.prototxt" does not'),
        (lambda: Solver(SolverConfig()), r"def net\(rank, world_size\)"),
        (lambda: Solver(SolverConfig(net="absent.py")), "no net file at"),
        (lambda: nets.golden(lr_mult={"*.bais": 2}), '"\\*.bais" matches no parameter'),
        (lambda: nets.golden(decay_mult={"*": -1}), "must be 0 or more"),
        (lambda: nets.golden(loss=nn.MSELoss()), "function of the model and a batch"),
        (lambda: nets.golden(tests=nets.noisy(0).train), r"tests=\[loader\]"),
        (lambda: make("", nets.golden(lr_mult={"*": 0})), "nothing to train"),
        (lambda: make("test_iter: [1, 1]", nets.noisy(0)), "2 test_iter .* 1 test sets"),
        (lambda: make("", nets.golden(tests=[iter([])])), "needs a test_iter"),
        (lambda: make("test_iter: 1", nets.golden(tests=[[]])).test(), "gave no batch"),
        (lambda: make("", nets.golden(train=[])).step(), "gave no batch"),
        (lambda: make("", nets.golden(loss=per_row)).step(), r"got shape \[8, 3\]"),
        (lambda: make("", nets.golden(loss=lambda m, b: {"a": 1})).step(), 'the key "loss"'),
        (lambda: make("", nets.golden(loss=lambda m, b: 1.0)).step(), r"without \.item"),
        (lambda: make("").step(-1), "0 or more"),
        (lambda: make("").add_callback(print), "on_start"),
        (lambda: make(f'snapshot: 1 snapshot_prefix: "{__file__}/a"'), "Change snapshot_prefix"),
        (lambda: make(f'max_iter: 1 snapshot_prefix: "{__file__}/a"').solve(), "Cannot write to"),
        (lambda: make("", run_dir=__file__), "Change the run folder"),
    ],
)
def test_bad_input_names_the_fix(action, message):
    with pytest.raises(FastdpError, match=message):
        action()


def test_closed_solver_leaves_a_plain_model():
    solver = make("")
    solver.step(2)
    solver.close()
    with pytest.raises(FastdpError, match="closed"):
        solver.step(1)
    fastdp.fuse(solver.net.model, torch.optim.SGD(solver.net.model.parameters()))


def test_layer_events_bracket_each_layer_and_change_no_gradient():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Identity(), nn.Linear(2, 1))
    twin, layers, seen = copy.deepcopy(model), Layers(model), []
    marks = {
        "before_forward": "(",
        "after_forward": ")",
        "before_backward": "[",
        "after_backward": "]",
    }
    for event, mark in marks.items():
        layers.on(event, lambda index, mark=mark: seen.append(f"{mark}{index}"))
    with layers.forward():
        loss = model(torch.ones(3, 2)).sum()
    layers.backward(loss)
    model(torch.ones(3, 2))
    assert "".join(seen) == "(0)0(1)1(2)2(3)3[3]3[1]1[0]0"
    twin(torch.ones(3, 2)).sum().backward()
    nets.assert_identical([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
