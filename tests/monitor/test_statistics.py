"""What a Monitor records, and how the records reach rank 0."""

import copy
import json
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fastdp
from fastdp import FastdpError, Monitor
from fastdp.monitor import delivery, monitor, records
from tests.cuda.toolkit import needs_gpu
from tests.monitor import loops
from tests.ranks import run


def lines(folder, kind=None):
    """Without the reader, which would forgive a duplicate."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    text = (folder / "stats.jsonl").read_text()
    found = [json.loads(line, parse_constant=refuse) for line in text.splitlines()]
    return [record for record in found if kind in (None, record["kind"])]


def test_a_run_says_what_it_is(tmp_path):
    loops.train(0, 1, tmp_path, steps=25, monitor={"config": {"data": tmp_path, "lr": 0.01}})
    start, *intervals, end = lines(tmp_path)
    assert (start["version"], start["kind"], start["world_size"]) == (1, "start", 1)
    assert start["worker"].endswith(f":{os.getpid()}") and start["run"] == end["run"]
    assert start["environment"]["torch"] == torch.__version__
    assert start["config"] == {"data": str(tmp_path), "lr": 0.01}
    assert (start["model"]["class"], start["model"]["count"]) == ("Model", 9 * 64 + 65 * 64)
    first = start["model"]["parameters"][0]
    assert (first["name"], first["shape"], first["count"]) == ("first.weight", [64, 8], 512)
    assert [record["step"] for record in intervals] == [*range(1, 11), 20, 25]
    for record in intervals:
        assert record["samples_per_second"] * record["seconds"] == pytest.approx(
            4 * record["steps"]
        )
        assert record["scalars"]["lr"] == 0.01 and record["memory_bytes"] > 1e7
    assert intervals[-1]["scalars"]["loss"] < intervals[0]["scalars"]["loss"]
    assert (end["status"], end["step"]) == ("finished", 25)


@pytest.mark.parametrize("transport", ["peer", "gloo"])
def test_each_part_gets_its_own_time_and_they_add_up(tmp_path, transport):
    pauses = {"data": 0.02, "forward": 0.04, "backward": 0.06, "test": 0.01, "snapshot": 0.03}
    run(loops.train, 2, tmp_path, 4, pauses, {"transport": transport}, {"interval": 4})
    intervals = [record for record in lines(tmp_path, "interval") if record["steps"]]
    assert len(intervals) == 2
    for record in intervals:
        split = record["split"]
        # A pause never ends early, so with the total fixed, none can be in the wrong part.
        assert all(split[part] >= 4 * seconds for part, seconds in pauses.items())
        assert all(split[part] > 0 for part in ("waiting", "communication", "update"))
        assert sum(split.values()) == pytest.approx(record["seconds"], rel=0.05)


def test_scalars_are_means_and_a_test_keeps_its_own(tmp_path):
    model, optimizer = loops.fused()
    with Monitor(model, tmp_path, interval=2, first_step=100) as watching:
        for number, batch in enumerate(watching.batches(fastdp.Prefetcher([None] * 4, "cpu"))):
            loops.step(model, optimizer, batch)
            watching.log(loss=torch.tensor([float(number)]), odd=float("nan"))
        with watching.phase("test"):
            for accuracy in watching.batches([0.25, 0.75]):
                model(torch.ones(8))
                watching.log(accuracy=accuracy)
    first, second, tail = lines(tmp_path, "interval")
    assert first["scalars"] == {"loss": 0.5, "odd": "nan", "lr": 0.01}
    assert (second["step"], second["scalars"]["loss"]) == (104, 2.5)
    assert 0 <= second["queue_depth"] <= 4 and second["loader"]["prefetched"]
    assert tail["split"]["forward"] == 0 < tail["split"]["test"]
    assert [(r["step"], r["scalars"]) for r in lines(tmp_path, "test")] == [
        (104, {"accuracy": 0.5})
    ]


def _one_step_with_norms(rank, world_size, folder, options):
    model, optimizer = loops.fused(**options)
    before = copy.deepcopy(model.module)
    before(torch.ones(4, 8)).square().mean().backward()
    with Monitor(model, folder, norms=True):
        loops.step(model, optimizer)
    return {
        "gradient": {name: p.grad.norm().item() for name, p in before.named_parameters()},
        "update": {name: 0.01 * p.grad.norm().item() for name, p in before.named_parameters()},
        "weight": {name: p.norm().item() for name, p in model.module.named_parameters()},
    }


@pytest.mark.parametrize(
    "options", [{}, {"transport": "gloo", "shard": True}, {"overlap": "update"}], ids=str
)
def test_norms(tmp_path, options):
    expected, _ = run(_one_step_with_norms, 2, tmp_path, options)
    if "overlap" in options:  # the gradient is gone by then
        del expected["gradient"]
    (found,) = [record["norms"] for record in lines(tmp_path) if "norms" in record]
    # An update is the difference of two fp32 weights that are a thousand times larger.
    assert found == {kind: pytest.approx(norms, rel=1e-3) for kind, norms in expected.items()}


def _with_and_without(rank, world_size, folder):
    results = []
    for watched in (False, True):
        torch.manual_seed(rank)
        model, optimizer = loops.fused()
        watching = watched and Monitor(model, folder, interval=1, norms=True)
        for _ in range(3):
            with model.no_sync():
                model(torch.randn(4, 8)).sum().backward()
            optimizer.step(lambda: model(torch.randn(4, 8)).sum().backward())  # noqa: B023
        results.append([p.tolist() for p in copy.deepcopy(model).parameters()])
    watching.close()
    assert "fastdp-monitor" not in [thread.name for thread in threading.enumerate()]
    return results


def test_watching_changes_nothing(tmp_path):
    for without, watched in run(_with_and_without, 2, tmp_path):
        assert watched == without
    assert [r["step"] for r in lines(tmp_path, "interval") if r["rank"] == 1] == [1, 2, 3]


def _in_own_folders(rank, world_size, root, closes):
    delivery._MESSAGE_BYTES = 1000  # so that lines are cut in two
    model, optimizer = loops.fused()
    watching = Monitor(model, root / str(rank), interval=1)
    for _ in range(30):
        loops.step(model, optimizer)
    time.sleep(0.2 * rank)
    if closes:
        watching.close()


@pytest.mark.parametrize("closes", [True, False])
def test_every_record_reaches_rank_0_once_without_a_shared_folder(tmp_path, closes):
    run(_in_own_folders, 3, tmp_path, closes)
    assert os.listdir(tmp_path) == ["0"]
    for rank in range(3):
        own = [record for record in lines(tmp_path / "0") if record["rank"] == rank]
        assert [record["seq"] for record in own] == list(range(32))
        assert own[-1]["status"] == "finished"


def _rank_0_gives_up(rank, world_size, folder):
    monitor._TIMEOUT = 0.1
    model, optimizer = loops.fused()
    watching = Monitor(model, folder)
    loops.step(model, optimizer)
    if rank == 0:
        watching.close()
    dist.barrier()
    if rank == 1:
        with pytest.warns(UserWarning, match="keeps its own"):
            watching.close()


def test_records_that_come_too_late_are_kept(tmp_path):
    run(_rank_0_gives_up, 2, tmp_path)
    kinds = [record["kind"] for record in records.read(tmp_path) if record["rank"] == 1]
    assert kinds == ["start", "interval", "end"]


def test_a_failing_destination_harms_neither_training_nor_the_others(tmp_path):
    def broken(record):
        raise OSError("server is down")

    seen = []
    with pytest.warns(UserWarning, match="did not reach broken.*server is down") as caught:
        loops.train(0, 1, tmp_path, monitor={"destinations": [broken, seen.append]})
    assert seen == lines(tmp_path) and len(caught) == 1


def test_tensorboard_reads_what_it_is_sent(tmp_path):
    options = {"destinations": ["tensorboard"], "interval": 2, "norms": True}
    run(loops.train, 2, tmp_path, 4, {}, {}, options)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    own = [r for r in lines(tmp_path, "interval") if r["rank"] == 0 and r["steps"]]
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == [
        (r["step"], pytest.approx(r["scalars"]["loss"])) for r in own
    ]
    assert {"rank 1/waiting ms", "weight norm/first.bias"} <= set(events.Tags()["scalars"])


def test_a_torn_line_costs_only_itself(tmp_path):
    loops.train(0, 1, tmp_path, steps=2)
    whole = len(lines(tmp_path))
    with open(tmp_path / "stats.jsonl", "a") as file:
        file.write('{"version":1,"ki')
    assert len(records.read(tmp_path)) == whole
    loops.train(0, 1, tmp_path, steps=2)
    with pytest.warns(UserWarning, match="1 damaged line"):
        assert len(records.read(tmp_path)) == 2 * whole


def _refused(rank, world_size, folder):
    model, _ = loops.fused()
    with pytest.raises(FastdpError, match=r"Cannot write statistics to .*Change run_dir"):
        Monitor(model, folder / "file" / "run")
    with pytest.raises(FastdpError, match=r"norms=False on rank 0 and .*norms=True on rank 1"):
        Monitor(model, folder, norms=rank == 1)


def test_a_bad_start_fails_on_every_rank(tmp_path):
    (tmp_path / "file").touch()
    run(_refused, 2, tmp_path)


def test_bad_calls(tmp_path):
    model, _ = loops.fused()
    for options, message in [
        ({"model": model.module}, "Pass what fastdp.fuse"),
        ({"run_dir": 3}, "run_dir is a int"),
        ({"interval": 0}, "interval is 0"),
        ({"first_step": -1}, "first_step is -1"),
        ({"config": "lr"}, "config is a str"),
        ({"destinations": "tensorboard"}, "Pass a list"),
        ({"destinations": ["tensorboard"], "run_dir": None}, "run's folder"),
    ]:
        with pytest.raises(FastdpError, match=message):
            Monitor(**{"model": model, "run_dir": tmp_path} | options)
    with Monitor(model, tmp_path) as watching:
        with pytest.raises(FastdpError, match="already has a Monitor"):
            Monitor(model, tmp_path)
        with pytest.raises(FastdpError, match=r"shape \[2\]"):
            watching.log(loss=torch.ones(2))
        with pytest.raises(FastdpError, match="phase is 'eval'"), watching.phase("eval"):
            pass
    with pytest.raises(FastdpError, match="closed"):
        watching.log(loss=1)


def _on_a_gpu(rank, world_size, folder):
    model, optimizer = loops.fused(loops.Model().cuda())
    loops.step(model, optimizer, torch.ones(4, 8, device="cuda"))
    with Monitor(model, folder, interval=50, norms=True) as watching:
        torch.cuda.set_sync_debug_mode("error")
        for batch in watching.batches(fastdp.Prefetcher([torch.ones(4, 8)] * 100, "cuda")):
            time.sleep(0.02)
            watching.log(loss=loops.step(model, optimizer, batch))
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_a_gpu_is_timed_without_a_sync(tmp_path):
    run(_on_a_gpu, 1, tmp_path, device="cuda")
    record = lines(tmp_path, "interval")[1]
    assert sum(record["split"].values()) == pytest.approx(record["seconds"], rel=0.05)
    assert record["split"]["other"] > 0.9 and record["gpu"]["peak_memory_bytes"] > 0
    assert record["scalars"]["loss"] > 0 and record["norms"]["update"]["first.bias"] > 0


def test_only_the_models_own_optimizer_counts_and_its_closure_is_split(tmp_path):
    model, optimizer = loops.fused(loops.Model(lambda part: 0.02))
    stranger = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with Monitor(model, tmp_path, interval=2):
        for _ in range(2):
            optimizer.step(lambda: (model(torch.ones(8)).sum().backward(), time.sleep(0.03)))
            stranger.step()
    (record,) = lines(tmp_path, "interval")
    assert (record["steps"], record["optimizers"]) == (2, [{"class": "SGD", "fused": True}])
    least = {"forward": 0.04, "backward": 0.04, "update": 0.06}
    assert all(record["split"][part] >= seconds for part, seconds in least.items())
