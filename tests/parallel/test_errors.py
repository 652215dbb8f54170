"""Whatever cannot work raises on every rank, names its cause, and leaves the weights alone."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW

import fastdp
from tests.twins import SETTINGS, assert_close, run_fused, saved_state, settings, weights

PEER = SETTINGS[0]


def raises(pattern):
    return pytest.raises(fastdp.FastdpError, match=pattern)


def with_parameter(tensor):
    net = nn.Linear(8, 3)
    net.extra = nn.Parameter(tensor)
    return net


def with_frozen_weight():
    net = nn.Linear(8, 3)
    net.weight.requires_grad_(False)
    return net


def sharing_memory():
    net = nn.Linear(8, 3)
    net.extra = nn.Parameter(net.weight.data[1])
    return net


# What rank 1 builds where the others have Linear(8, 3), and the error.
UNFIT = [
    (
        lambda: nn.Linear(8, 4),
        r"'weight' \(shape \(3, 8\).*rank 1 has parameter 'weight' \(shape \(4",
    ),
    (lambda: nn.Linear(8, 3, bias=False), r"'bias'.*rank 1 has nothing more"),
    (lambda: nn.Linear(8, 3).bfloat16(), r"'weight'.*float32.*rank 1.*bfloat16"),
    (lambda: nn.Linear(8, 3).requires_grad_(False), r"rank 1, no parameter .* requires a gradient"),
    (with_frozen_weight, r"'weight'.*trainable.*rank 1.*frozen"),
    (lambda: nn.LazyLinear(3), r"'weight' is not initialised"),
]


def unfit_models(job):
    for build, pattern in UNFIT:
        net = (build() if job.rank == 1 else nn.Linear(8, 3)).to(job.device)
        before = weights(net) if job.rank != 1 else None
        with raises(pattern) as caught:
            job.start(SGD, net)
        assert isinstance(caught.value, ValueError)
        assert before is None or all(map(torch.equal, weights(net).values(), before.values()))
    job.options["bucket_cap_mb"] = 1 + job.rank
    with raises(r"bucket_cap_mb=1 where rank 1 has bucket_cap_mb=2"):
        job.start()


@settings()
def test_unfit_or_unlike_models(setting):
    run_fused(unfit_models, setting, world_size=3)


class Lookup(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table, self.scale = nn.Parameter(torch.randn(9, 3)), nn.Parameter(torch.ones(3))
        self.sparse = sparse

    def forward(self, inputs):
        rows = inputs.argmax(1)
        return nn.functional.embedding(rows, self.table, sparse=self.sparse) * self.scale


def fails_and_keeps_the_weights(job, model, optimizer, pattern, between=lambda: None):
    before = weights(model)
    with raises(pattern):
        job.train(model, optimizer, 1, between)
        job.notice_errors(model)
    assert_close(weights(model), before, tolerance=0)


def sparse_gradient(job, sparse_ranks):
    model, optimizer = job.start(SGD, Lookup(job.rank in sparse_ranks))
    fails_and_keeps_the_weights(job, model, optimizer, r"'table' has a sparse gradient")


@settings()
@pytest.mark.parametrize(("world_size", "sparse_ranks"), [(2, [1]), (2, [0, 1])])
def test_a_sparse_gradient(setting, world_size, sparse_ranks):
    run_fused(sparse_gradient, setting, sparse_ranks, world_size=world_size)


def settings_differ(job):
    for optimizer_class, change, pattern in [
        (AdamW, {"lr": 0.5}, "lr differs between rank 0 and rank 2"),
        (AdamW, {"betas": (0.9, 0.5)}, r"betas\[1\] differs"),
    ]:
        model, optimizer = job.start(optimizer_class)
        job.train(model, optimizer, 2)
        if job.rank == 2:
            optimizer.param_groups[0] |= change
        fails_and_keeps_the_weights(job, model, optimizer, pattern)
        with raises(pattern):  # and it stays failed
            job.loss(model)
        if job.device.type == "cpu":
            entry = optimizer.state_dict()["state"][0]  # nothing is lost
            assert entry["step"] == 2 and entry["exp_avg"].any()


@settings(lambda setting: setting.shard)
def test_settings_that_differ_between_ranks(setting):
    run_fused(settings_differ, setting, world_size=3)


def one_weight_is_edited(job):
    for name, element in [("2.weight", 0), ("2.weight", -1), ("0.bias", 3)]:
        net = job.mlp()
        net[0].bias.requires_grad_(False)
        model, optimizer = job.start(SGD, net)
        job.train(model, optimizer, 2)
        if job.rank == 1:
            net.get_parameter(name).data.view(-1)[element] += 1e-3
        with raises(rf"'{name}' differs between rank 0 and rank 1"):
            job.train(model, optimizer, 16)
            job.notice_errors(model)


@settings(lambda setting: setting.shard)
def test_a_weight_edited_on_one_rank(setting):
    run_fused(one_weight_is_edited, setting)


def out_of_step(job):
    model, optimizer = job.start(AdamW)
    with raises(r"rank 0 is in optimizer.step\(\) while rank 1 is averaging gradients"):
        for _ in range(2):
            job.loss(model).backward()
            if job.rank == 0:
                optimizer.step()
        job.notice_errors(model)

    model, optimizer = job.start(AdamW)
    job.train(model, optimizer, 1)
    if job.rank == 1:
        optimizer.state.clear()
    fails_and_keeps_the_weights(job, model, optimizer, r"load_state_dict|same optimizer state")

    model, optimizer = job.start(AdamW)

    def clip_alone():
        if job.rank == 1:
            model.module[0].weight.grad.mul_(0.5)

    fails_and_keeps_the_weights(job, model, optimizer, r"edited \.grad differently", clip_alone)


@settings(lambda setting: setting.device == "cpu" and setting.shard)
def test_ranks_out_of_step(setting):
    run_fused(out_of_step, setting)


def gradients_edited_unalike(job):
    for edit, pattern in [
        (lambda grad: grad.div_(1 + job.rank), r"edited \.grad differently"),
        (lambda grad: grad.add_(job.randn(33)), "write different values"),
    ]:
        net = job.mlp()
        model, optimizer = job.start(SGD, net)
        between = functools.partial(lambda edit, bias: edit(bias.grad), edit, net[0].bias)
        fails_and_keeps_the_weights(job, model, optimizer, pattern, between)


@settings(lambda setting: setting.shard)
def test_shards_of_unlike_gradients_are_never_mixed(setting):
    run_fused(gradients_edited_unalike, setting)


def broken_promises(job):
    for misuse, pattern in [
        (lambda m, o: nn.utils.clip_grad_norm_(m.parameters(), 1), "used up during backward"),
        (lambda m, o: (m.zero_grad(), job.loss(m).backward()), r"second backward\(\)"),
        (lambda m, o: o.param_groups[0].update(lr=1), "settings changed"),
        (lambda m, o: m.zero_grad(), "was changed before step"),
        (lambda m, o: o.step(), "used up during backward"),
    ]:
        model, optimizer = job.start()
        with model.no_sync():
            job.loss(model).backward()
        job.loss(model).backward()
        optimizer.step()
        with raises(pattern):
            job.train(model, optimizer, 1, functools.partial(misuse, model, optimizer))


@settings(lambda setting: setting.shard)
def test_promises_of_updating_in_backward(setting):
    run_fused(broken_promises, setting, overlap="update")


def unsupported(job):
    model, _ = job.start()
    for wrapped in (model, model.module):
        with raises("are sharded.*in place of DDP"):
            DistributedDataParallel(wrapped)
    with raises("another wrapper has some of these parameters"):
        job.start(SGD, model.module[0])
    with raises("cannot be sharded, because it has the comm hook .*<lambda>"):
        model.register_comm_hook(None, lambda state, bucket: None)
    with raises("cannot be sharded.*private reducer._remove_autograd_hooks"):
        model._remove_autograd_hooks()
    for net, pattern in [
        (sharing_memory(), "separate tensors over the same memory"),
        (with_parameter(torch.ones(2).double()), "'extra' is torch.float64"),
        (with_parameter(torch.ones(2).cfloat()), "'extra' is torch.complex64"),
        (nn.Sequential(nn.Embedding(4, 4, sparse=True)), "'0.weight' gets sparse gradients"),
    ]:
        with raises(pattern):
            job.start(SGD, net)
    with raises("none of the optimizer's parameters"):
        job.wrap(job.mlp(), SGD(job.mlp().parameters()))

    from torch.distributed.fsdp import fully_shard

    with raises("is a DTensor"):
        job.start(SGD, fully_shard(job.mlp()))


def test_what_cannot_be_sharded_names_the_fix():
    run_fused(unsupported, PEER)


def replaces_what_the_optimizer_holds(job):
    model, optimizer = job.start()
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    with pytest.warns(UserWarning, match=r"'0\.weight' was replaced.*assign=True"):
        job.train(model, optimizer, 1)


@settings(lambda setting: setting.transport == "gloo")
def test_an_optimizer_that_holds_replaced_parameters_is_reported(setting):
    run_fused(replaces_what_the_optimizer_holds, setting)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"transport": "mpi"}, "transport is 'mpi'.*'peer'"),
        ({"transport": "nccl"}, "cannot serve a model on cpu.*'gloo'"),
        ({"overlap": True}, "overlap is True.*'reduce'"),
        ({"shard": "yes"}, "shard is 'yes'"),
        ({"bucket_cap_mb": 0}, "bucket_cap_mb is 0"),
        ({"timeout": float("inf")}, "timeout is inf"),
        ({"device_ids": [0]}, "device_ids.*model is on cpu"),
    ],
)
def test_bad_options(options, pattern):
    net = nn.Linear(2, 2)
    with raises(pattern):
        fastdp.fuse(net, SGD(net.parameters()), **options)


def wrong_state_is_loaded(job):
    model, optimizer = job.start()
    job.train(model, optimizer, 1)
    saved_state(optimizer)
    state = optimizer.state_dict()
    state["state"][1] = {"momentum_buffer": torch.ones(5)}
    optimizer.load_state_dict(state)
    fails_and_keeps_the_weights(job, model, optimizer, r"momentum_buffer for .* shape \(33,\)")


@settings()
def test_state_of_the_wrong_shape(setting):
    run_fused(wrong_state_is_loaded, setting)


def backward_raises(job):
    model, optimizer = job.start()

    def fail(_):
        raise ZeroDivisionError

    output = model(job.randn(5, 8))
    hook = output.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        output.sum().backward()
    hook.remove()
    output.sum().backward()  # nothing had left, so nothing is wrong
    optimizer.step()
    model.module[0].weight.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        job.train(model, optimizer, 1)
    with raises(r"backward\(\) was interrupted"):
        job.loss(model)


@settings(lambda setting: setting.device == "cpu")
def test_a_backward_pass_that_raises(setting):
    run_fused(backward_raises, setting)
