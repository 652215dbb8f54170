"""The forks' fields in net files that choose speed or memory, and leave the net as it is."""

from typing import Any

from fastdp.formats.prototxt import Field

_HINTS = frozenset(
    [
        # Intel's Caffe, which also has more engines.
        "engine",
        # NVIDIA's Caffe. Its types and its loss scale serve fp16, and fastdp computes in fp32.
        *("conv_algos_override", "cudnn_convolution_algo_seeker", "reduce_buckets"),
        *("cudnn_math_override", "default_cudnn_math_override", "eltwise_mem_sharing"),
        *("threads", "parser_threads", "cache", "use_gpu_transform"),
        *("global_grad_scale", "global_grad_scale_adaptive"),
        *(
            f"{default}{direction}_{what}"
            for default in ("", "default_")
            for direction in ("forward", "backward")
            for what in ("type", "math")
        ),
        # TSN's.
        "mem_param",
        # DeepLab's, which relaxes a check of the weights' shapes.
        "strict_dim",
    ]
)
_ENGINES_OF_CAFFE = ("DEFAULT", "CAFFE", "CUDNN", "0", "1", "2")


def without(fields: list[Field], descriptor: Any, found: set[str]) -> list[Field]:
    """The other fields of a protobuf message, at every depth. The hints' names go to `found`."""
    kept = []
    for field in fields:
        known = descriptor.fields_by_name.get(field.name)
        if field.name in _HINTS:
            if not known or any(value not in _ENGINES_OF_CAFFE for value in field.values):
                found.add(field.name)
        elif known and known.message_type:
            values = [
                value if isinstance(value, str) else without(value, known.message_type, found)
                for value in field.values
            ]
            kept.append(field._replace(values=values))
        else:
            kept.append(field)
    return kept
