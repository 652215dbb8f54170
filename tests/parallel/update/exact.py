"""Twins whose averaged gradients have the same bits, for optimizers that magnify any difference."""

import torch


def exact_mlp(job, dtype=torch.float32):
    """Its gradients are small multiples of 3/256, so any order of averaging gives the same mean."""
    net = job.mlp().to(dtype)
    for parameter in net.parameters():
        parameter.register_hook(lambda g: (g * 128).round().clamp(-20, 20) * (3 / 256))
    return net


def cloned_state(optimizer):
    state = optimizer.state_dict()["state"]
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.cpu().clone(), state)


def in_turn(job, scripts, *args):
    """Many scripts on one set of ranks."""
    results = {script.__name__: script(job, *args) for script in scripts}
    return {"weights": {name: result.pop("weights") for name, result in results.items()}} | results
