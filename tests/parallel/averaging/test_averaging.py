"""Parameter averaging, against all the ranks simulated in one process with torch.optim alone."""

import copy
import os

import pytest
import torch
from torch import nn

import fastdp
from fastdp import Averaging, FastdpError
from tests.twins import Job, assert_close, run_fused, settings, weights

unsharded = settings(lambda setting: not setting.shard)

OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, lr=0.05, momentum=0.9, dampening=0.2),
    "Adam": lambda p: torch.optim.Adam(p, lr=0.01, amsgrad=True, eps=1e-3),
    # These have no rule in the kernel. Rprop's state does not start from zero.
    "RMSprop": lambda p: torch.optim.RMSprop(p, lr=0.002, centered=True, eps=1e-3),
    "Rprop": lambda p: torch.optim.Rprop(p, lr=0.01),
    "Adagrad": lambda p: torch.optim.Adagrad(p, lr=0.01, initial_accumulator_value=0.1),
}
STATES = {
    "SGD": ["average", "keep", "reset"],
    "Adam": ["average", "keep", "reset"],
    "Adagrad": ["average", "reset"],
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 5, 2, bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(5)
        self.head, self.rare = nn.Linear(5, 70), nn.Linear(5, 70)

    def forward(self, inputs, use_rare):
        hidden = self.norm(self.conv(inputs).flatten(1)).tanh()
        return self.head(hidden) + (self.rare(hidden) if use_rare else 0)


def backward(model, rank, step):
    """Rank 0 first uses `rare` in the third period, and the others at different times."""
    inputs = torch.randn(6, 2, 2, 2, generator=torch.Generator().manual_seed(100 * step + rank))
    use_rare = step >= 7 if rank == 0 else step % (rank + 1) == 1
    model.zero_grad()
    output = model(inputs.to(next(model.parameters())), use_rare)
    (output.float() - 1).square().mean().backward()


def mean(tensors):
    return torch.stack(list(tensors)).double().mean(0)


@torch.no_grad()
def average_by_hand(models, optimizers, state):
    for tensors in zip(*(model.state_dict().values() for model in models), strict=True):
        value = mean(tensors) if tensors[0].is_floating_point() else tensors[0].clone()
        for tensor in tensors:
            tensor.copy_(value)
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        pairs = list(zip(optimizers, parameters, strict=True))
        used = [o.state[p] for o, p in pairs if o.state.get(p) and o.state[p].get("step", 1)]
        for optimizer, parameter in pairs if used and state == "average" else ():
            optimizer.state[parameter] = {
                key: max(e[key] for e in used).clone()
                if key == "step"
                else mean(e[key] for e in used).float()
                for key in used[0]
            }


def simulate(initial, make_optimizer, world_size, state, ends):
    models = [copy.deepcopy(initial) for _ in range(world_size)]
    optimizers = [make_optimizer(model.parameters()) for model in models]
    for step in range(ends[-1]):
        for rank, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            backward(model, rank, step)
            optimizer.step()
        if step + 1 in ends:
            average_by_hand(models, optimizers, state)
            if state == "reset":
                optimizers = [make_optimizer(model.parameters()) for model in models]
    return models, optimizers


def against_simulation(job):
    results = {}
    for name, make_optimizer in OPTIMIZERS.items():
        for state in STATES.get(name, ["average"]):
            plain = Net().to(job.device)
            optimizer = make_optimizer(plain.parameters())
            job.options["averaging"] = Averaging(3, state)
            model = job.wrap(plain, optimizer)
            initial = copy.deepcopy(plain)
            for step in range(11):
                backward(model, job.rank, step)
                optimizer.step()
                if step == 3:
                    model.average()
                    model.average()
            assert (model.stats()["averages"], model.stats()["shard"]) == (5, False)
            assert job.world_size == 1 or model.stats()["transport"] == job.setting.transport
            model.close()

            ends = 3, 4, 7, 10, 11
            models, optimizers = simulate(initial, make_optimizer, job.world_size, state, ends)
            assert_close({name: plain.state_dict()}, {name: models[job.rank].state_dict()})
            if state != "reset":
                expected = optimizers[job.rank].state_dict()["state"]
                assert_close({name: optimizer.state_dict()["state"]}, {name: expected})
            results[name, state] = {key: t.cpu() for key, t in plain.state_dict().items()}
    return results


@unsharded
@pytest.mark.parametrize("world_size", [1, 3])
def test_matches_a_simulation_of_all_ranks(setting, world_size):
    first, *others = run_fused(against_simulation, setting, world_size=world_size)
    for other in others:
        assert_close(other, first, tolerance=0)


def every_step(job):
    results = []
    for fused, options in [(False, {}), (True, {}), (True, {"overlap": "update"})]:
        twin = Job(job.rank, 2, job.setting, fused, options | {"averaging": Averaging(1, "keep")})
        plain = twin.mlp()
        optimizer = torch.optim.SGD(plain.parameters(), lr=0.1, weight_decay=0.01)
        twin.train(twin.wrap(plain, optimizer), optimizer, 20)
        results.append(weights(plain))
    assert_close(results[1], results[0], 1e-6)
    assert_close(results[2], results[1], 0)


@unsharded
def test_plain_sgd_averaged_every_step_is_ddp(setting):
    run_fused(every_step, setting)


def small_updates(job):
    for state in ("average", "keep", "reset"):
        plain = nn.ParameterList([torch.ones(40), torch.ones(3)])
        plain.to(job.device, torch.bfloat16)
        optimizer = torch.optim.SGD(plain.parameters(), lr=2**-14)
        job.options["averaging"] = Averaging(2, state)
        job.wrap(plain, optimizer)
        # No period moves a weight by half of bf16's spacing, and only rank 1 moves the second.
        for _ in range(64):
            optimizer.zero_grad()
            (
                plain[0].sum() * (1 + 2 * job.rank) + (plain[1].sum() * 4 if job.rank else 0)
            ).backward()
            optimizer.step()
        for weight in plain:
            expected = torch.full(weight.shape, 1 - 64 * 2 * 2**-14)
            assert_close(optimizer.state[weight]["master"], expected, 0)
            assert_close(weight.data.float(), expected, 0)

        optimizer.step()
        plain[0].data.fill_(2 + job.rank)  # an edit wins over the master
        optimizer.zero_grad()
        optimizer.step()
        assert (plain[0] == 2.5).all()


@unsharded
def test_masters_are_what_is_averaged(setting):
    run_fused(small_updates, setting, master_weights=True)


class Twice(torch.optim.SGD):
    def step(self):
        super().step()


def two_optimizers(job):
    plain = nn.ParameterList(torch.zeros(2, device=job.device) for _ in range(3))
    torch.optim.SGD([plain[1]])  # once it has been built, SGD's own `step` runs the hooks too
    often, seldom = torch.optim.SGD([plain[0]], lr=1), Twice([plain[1]], lr=1)
    model = job.wrap(plain, [often, seldom])
    for weight in plain:
        weight.grad = torch.full_like(weight, -2.0 * job.rank)
    seen = []
    for optimizer in (often, seldom, often, often, seldom):
        plain[2].data += 2 * job.rank  # no optimizer has it
        optimizer.step()
        seen.append([weight[0].item() for weight in plain])
    model.average()
    return [*seen, [weight[0].item() for weight in plain]]


@unsharded
def test_each_optimizer_has_its_own_period(setting):
    assert run_fused(two_optimizers, setting, averaging=Averaging(2)) == [
        [[0, 0, 0], [0, 0, 0], [2, 0, 3], [2, 0, 3], [2, 2, 5], [3, 2, 5]],
        [[2, 0, 2], [2, 2, 4], [2, 2, 3], [4, 2, 5], [4, 2, 5], [3, 2, 5]],
    ]


def buffers(job):
    plain = job.mlp()
    plain[0].requires_grad_(False)
    mask = torch.full((9,), torch.finfo(torch.float32).min)
    for name, value in {
        "mask": mask,
        "table": torch.randn(500).bfloat16(),
        "empty": torch.zeros(0),
        "precise": torch.zeros((), dtype=torch.float64),
        "halves": torch.zeros(3, dtype=torch.float16),
        "order": torch.arange(3),
        "signs": torch.ones(2),
        "own": torch.zeros(1),
    }.items():
        plain.register_buffer(name, value.to(job.device))
    plain._ddp_params_and_buffers_to_ignore = ["own"]
    optimizer = torch.optim.Adam(plain.parameters())
    model = job.wrap(plain, optimizer)
    before = copy.deepcopy(plain.state_dict())
    plain.precise += 1 + 2**-40 * job.rank
    plain.halves += 60000 - 32 * job.rank
    plain.order = plain.order.roll(job.rank)
    plain.signs *= (-1) ** job.rank
    plain.own += job.rank
    job.train(model, optimizer, 4)
    for name in ("mask", "table", "order", "0.weight"):
        assert_close(plain.state_dict()[name], before[name], 0)
    assert (plain.precise.item(), plain.own.item()) == (1 + 2**-40, job.rank)
    assert plain.halves.tolist() == [59968] * 3
    assert plain.signs.tolist() == pytest.approx([1 / 3] * 2)

    # With nothing new, averaging again changes no bit.
    before = copy.deepcopy([plain.state_dict(), optimizer.state_dict()["state"]])
    model.average()
    assert_close([plain.state_dict(), optimizer.state_dict()["state"]], before, 0)


@unsharded
def test_what_is_the_same_everywhere_stays_exact(setting):
    run_fused(buffers, setting, world_size=3, averaging=Averaging(2))


def growing(job):
    model, optimizer = job.start()
    job.train(model, optimizer, 3)
    head = nn.Linear(3, 3).to(job.device)
    model.module.append(head)
    optimizer.add_param_group({"params": head.parameters()})
    job.loss(model)
    started = weights(head)
    job.train(model, optimizer, 1)
    return started, weights(model)


@unsharded
def test_new_layers_start_from_rank_0s_weights(setting):
    assert_close(*run_fused(growing, setting, averaging=Averaging(2)), 0)


def mistakes(job):
    def started(averaging=Averaging(4), kind=torch.optim.SGD):  # noqa: B008
        job.options["averaging"] = averaging
        return job.start(kind)

    with pytest.raises(FastdpError, match=r"rank 0 has averaging=.*4.* rank 1 has averaging=.*5"):
        started(Averaging(4 + job.rank))

    model, optimizer = started()
    with pytest.raises(FastdpError, match="rank 0 has taken 4 steps and rank 1 2 steps"):
        job.train(model, optimizer, 2 if job.rank else 4)
        model.average()
    with pytest.raises(FastdpError, match="same number of batches"):
        optimizer.step()
    with pytest.warns(UserWarning, match="could not recover"):
        model.close()

    model, optimizer = started()
    optimizer.param_groups[0]["lr"] += job.rank
    with pytest.raises(FastdpError, match="lr differs between rank 0 and rank 1"):
        job.train(model, optimizer, 4)

    model, optimizer = started()
    model.module.register_buffer("cache", torch.zeros(1 + job.rank, device=job.device))
    with pytest.raises(FastdpError, match=r"rank 0 has 'cache' \(shape \(1,\)"):
        model.average()

    for kind in (torch.optim.SGD, torch.optim.RMSprop):
        model, optimizer = started(kind=kind)
        before, scaler = weights(model), torch.amp.GradScaler(job.device.type)
        scaler.scale(job.loss(model) * float("inf") ** job.rank).backward()
        with pytest.raises(FastdpError, match="GradScaler"):
            scaler.step(optimizer)
        assert_close(weights(model), before, 0)
        torch.amp.GradScaler(job.device.type, enabled=False).step(optimizer)
        model.close()
        assert "_step_supports_amp_scaling" not in vars(optimizer)

    plain = job.mlp()
    optimizer = torch.optim.LBFGS(plain.parameters(), max_iter=2)
    model = job.wrap(plain, optimizer)
    optimizer.step(lambda: (loss := job.loss(model), loss.backward())[0])
    with pytest.raises(FastdpError, match=r'cannot be averaged\. Pass state="keep"'):
        model.average()


@unsharded
def test_mistakes_raise_on_every_rank(setting):
    run_fused(mistakes, setting)


def losing_a_rank(job):
    model, optimizer = job.start()
    job.train(model, optimizer, 5)
    if job.rank == 1:
        os._exit(1)
    with pytest.raises(FastdpError, match=r"rank 1|another rank"):
        job.train(model, optimizer, 3)
    return model.stats()["averages"]


@unsharded
def test_dead_rank_is_an_error_at_the_next_average(setting):
    assert run_fused(losing_a_rank, setting, may_die=[1], averaging=Averaging(4)) == [1, None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"averaging": Averaging(0)}, "1 or more"),
        (lambda: {"averaging": Averaging(2.0)}, "whole number"),
        (lambda: {"averaging": Averaging(True)}, "whole number"),
        (lambda: {"averaging": Averaging(2, "mean")}, "'average', 'keep' or 'reset'"),
        (lambda: {"averaging": 8}, r"fastdp\.Averaging\(every=K\)"),
        (lambda: {"averaging": Averaging(), "shard": True}, "Leave shard out"),
    ],
)
def test_bad_options(options, message):
    model = nn.Linear(1, 1)
    with pytest.raises(FastdpError, match=message):
        fastdp.fuse(model, torch.optim.SGD(model.parameters()), **options())
