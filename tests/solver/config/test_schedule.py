"""The schedules that Caffe's recorded runs don't cover. test_trajectories.py has the others."""

import pytest
import torch

from fastdp import FastdpError, SolverConfig
from fastdp.solver.config import schedule


def rates(text, iterations):
    config = SolverConfig.from_text(text)
    return [schedule.rate(config, iteration, 0) for iteration in iterations]


def test_cosine_equals_torch():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    reference = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=20, eta_min=0.01)
    expected = []
    for _ in range(21):
        expected += reference.get_last_lr()
        optimizer.step()
        reference.step()
    text = 'base_lr: 0.5 lr_policy: "cosine" max_iter: 20 min_lr: 0.01'
    assert rates(text, range(21)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # The policy takes over at its own iteration, not shifted.
        (
            'lr_policy: "exp" gamma: 0.5 warmup_iter: 4 warmup_start_lr: 0.2',
            [0.2, 0.4, 0.6, 0.8, 1 / 16, 1 / 32],
        ),
        ('lr_policy: "fixed" rampup_interval: 4 rampup_lr: 0.2', [0.2, 0.25, 0.4, 0.65, 1, 1]),
        ('lr_policy: "fixed" rampup_interval: 4 min_lr: 0.1', [0.1, 0.1, 0.25, 0.5625, 1, 1]),
        ('lr_policy: "exp" gamma: 0.5 min_lr: 0.2', [1, 0.5, 0.25, 0.2, 0.2, 0.2]),
        ('lr_policy: "poly" power: 2 max_iter: 4 min_lr: 0.2', [1, 0.65, 0.4, 0.25, 0.2, 0.2]),
        ('lr_policy: "poly" power: 0.5 max_iter: 1', [1, 0, 0, 0, 0, 0]),
        ('lr_policy: "multifixed" stagelr: [3, 2, 1] stageiter: [1, 2, 4]', [3, 3, 2, 1, 1, 1]),
        ('lr_policy: "sigmoid" gamma: -1000 stepsize: 2', [1, 1, 0.5, 0, 0, 0]),
    ],
)
def test_first_rates(text, expected):
    assert rates(f"base_lr: 1 {text}", range(6)) == pytest.approx(expected)


def test_gamma_is_float32_as_in_caffe():
    expected = torch.tensor(0.9999).double().pow(50000).item()
    assert rates('base_lr: 1 lr_policy: "exp" gamma: 0.9999', [50000]) == pytest.approx([expected])


def test_warm_up_scales_the_momentum_of_sgd_only():
    text = 'base_lr: 1 lr_policy: "fixed" momentum: 0.5 warmup_iter: 4'
    sgd, adam = SolverConfig.from_text(text), SolverConfig.from_text(f'{text} type: "Adam"')
    assert [schedule.momentum(sgd, i) for i in range(5)] == [0.5, 0.5, 1.0, 0.75, 0.5]
    assert schedule.momentum(adam, 2) == 0.5


def test_rate_that_overflows_is_an_error():
    with pytest.raises(FastdpError, match="infinite rate at iteration 2000"):
        rates('base_lr: 1 lr_policy: "exp" gamma: 10', [2000])
