"""CPU versions of common operators, or of cases of them, that torch has only for CUDA."""

import torch

aten = torch.ops.aten


def other_dims(input):
    return [0, *range(2, input.dim())]


def per_channel(values, input):
    return values.view(-1, *[1] * (input.dim() - 2))


# SyncBatchNorm's five steps.


def batch_norm_stats(input, eps):
    variance, mean = torch.var_mean(input.float(), other_dims(input), correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(
    input, means, invstds, running_mean, running_var, momentum, eps, counts
):
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (shares * means).sum(0)
    variance = (shares * (invstds**-2 - eps + (means - mean) ** 2)).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(input, weight, bias, mean, invstd, eps):
    scale = invstd if weight is None else invstd * weight
    output = (input - per_channel(mean, input)) * per_channel(scale, input)
    return (output if bias is None else output + per_channel(bias, input)).to(input.dtype)


def batch_norm_backward_reduce(grad, input, mean, invstd, weight, *wanted):
    plain = grad.float().sum(other_dims(input))
    centred = (grad * (input - per_channel(mean, input))).sum(other_dims(input))
    return plain, centred, centred * invstd, plain.clone()


def batch_norm_backward_elemt(grad, input, mean, invstd, weight, plain, centred, counts):
    total = counts.sum()
    slope = per_channel(centred * invstd**2 / total, input)
    result = grad - per_channel(plain / total, input) - (input - per_channel(mean, input)) * slope
    scale = invstd if weight is None else invstd * weight
    return (result * per_channel(scale, input)).to(input.dtype)


# Under autocast, CUDA's softmax reads fp16 and writes fp32.


def widening(op):
    return lambda input, dim, half_to_float: op(
        input.float() if half_to_float else input, dim, False
    )


def narrowing(op):
    return lambda grad, output, dim, dtype: op(grad, output, dim, grad.dtype).to(dtype)


def rms_norm_backward(*arguments):
    from torch._decomp import decomposition_table  # which is slow to import

    return decomposition_table[aten._fused_rms_norm_backward.default](*arguments)


BY_NAME = {
    "batch_norm_stats": batch_norm_stats,
    "batch_norm_gather_stats_with_counts": batch_norm_gather_stats_with_counts,
    "batch_norm_elemt": batch_norm_elemt,
    "batch_norm_backward_reduce": batch_norm_backward_reduce,
    "batch_norm_backward_elemt": batch_norm_backward_elemt,
    "_softmax": widening(aten._softmax),
    "_log_softmax": widening(aten._log_softmax),
    "_softmax_backward_data": narrowing(aten._softmax_backward_data),
    "_log_softmax_backward_data": narrowing(aten._log_softmax_backward_data),
    "_fused_rms_norm_backward": rms_norm_backward,
}
