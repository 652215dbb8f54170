"""The native engine. See the headers in csrc. Memory is passed as `Tensor.data_ptr()`."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any

from torch import Tensor

class Buffer:
    bytes: int
    def slice(self, offset: int, bytes: int) -> Buffer: ...
    def to_dlpack(self) -> Any: ...

class DType(Enum):
    FLOAT32 = ...
    BFLOAT16 = ...
    FLOAT16 = ...
    BYTE = ...

class Compression(Enum):
    NONE = ...
    BFLOAT16 = ...
    FLOAT16 = ...

class Role(Enum):
    LOCAL = ...
    WATCHED = ...
    REPLICATED = ...
    SHARDED = ...

class ParameterSpec:
    def __init__(
        self,
        name: str,
        count: int,
        dtype: DType,
        role: Role,
        compared: bool = True,
        optimizer: int = -1,
        cost: float = 0.0,
    ) -> None: ...

class Piece:
    owner: int
    in_parameter: int
    in_shard: int
    count: int

class Placement:
    bucket: int
    offset: int
    owner: int
    pieces: list[Piece]

class Bucket:
    dtype: DType
    sharded: bool
    bits: int
    parameters: list[int]
    count: int
    shard_count: int
    gradient_offset: int

class Plan:
    # Each read of these two builds a new list.
    placements: list[Placement]
    buckets: list[Bucket]
    arena_bytes: int
    shard_bytes: int
    ranks_per_machine: int
    def __init__(
        self,
        specs: Sequence[ParameterSpec],
        ranks: int,
        bucket_cap_bytes: int,
        compression: Compression = ...,
        bits: int = 0,
    ) -> None: ...

class Group:
    def __init__(
        self,
        rank: int,
        size: int,
        timeout: float,
        all_gather: Callable[[bytes], list[bytes]],
        log: Callable[[str], object],
        on_wait: Callable[[float], object] = ...,
    ) -> None: ...

def gave_up(rank: int, timeout: float, awaited: str, /) -> str: ...
def rank_is_gone(rank: int, waiting_rank: int, reason: str, /) -> str: ...

class Device:
    def finish(self) -> None: ...
    def check(self) -> None: ...

class CpuDevice(Device):
    kernels: str
    def set_threads(self, threads: int) -> None: ...
    def run_stopwatch(self, running: bool, /) -> None: ...
    # Seconds so far of waiting, communication and update.
    def read_stopwatch(self) -> list[float]: ...

class Communicator:
    def __init__(self, target: object) -> None: ...

class Transport:
    bytes: int
    averages: Buffer | None
    one_sided: bool

def supported_cpu_kernels() -> list[str]: ...
def shared_memory_transport(device: CpuDevice, plan: Plan, group: Group) -> Transport: ...
def collective_transport(
    device: Device,
    plan: Plan,
    rank: int,
    communicator: Communicator,
    allocate: Callable[[int], Tensor] | None,
) -> Transport: ...
def cuda_build() -> str: ...
def cuda_device(gpu: int, group: Group) -> Device: ...
def cuda_stream_state(device: Device) -> tuple[float, str]: ...
def cuda_rank_has_left(device: Device, reason: str) -> None: ...
def nccl_communicator(device: Device, group: Group, options: bytes) -> Communicator: ...
def cuda_peer_transport(
    device: Device, plan: Plan, group: Group, allocate: Callable[[int], Tensor] | None
) -> Transport: ...

class Rule(Enum):
    SGD = ...
    ADAM = ...
    CAFFE_SGD = ...
    CAFFE_NESTEROV = ...
    CAFFE_ADAGRAD = ...
    CAFFE_RMSPROP = ...
    CAFFE_ADADELTA = ...
    CAFFE_ADAM = ...

class Hyper:
    def __init__(
        self,
        *,
        rule: Rule = ...,
        lr: float = 0,
        weight_decay: float = 0,
        momentum: float = 0,
        momentum2: float = 0,
        dampening: float = 0,
        eps: float = 0,
        nesterov: bool = False,
        maximize: bool = False,
        amsgrad: bool = False,
        decoupled: bool = False,
        l1: bool = False,
    ) -> None: ...

class Step:
    settings: list[tuple[str, int]]
    leaves_gathering: bool
    is_unchecked: bool
    compares_all_weights: bool
    def __init__(
        self,
        optimizer: int = 0,
        groups: Sequence[Hyper] = (),
        settings: Sequence[tuple[str, int]] = (),
    ) -> None: ...

class BufferLayout:
    def __init__(self, names: Sequence[str], digest: int, first_resized: int) -> None: ...

class Overlap(Enum):
    NONE = ...
    REDUCE = ...
    UPDATE = ...

class Operation(Enum):
    SAVE_STATE = ...
    NEW_PLAN = ...
    WRITE = ...

class Engine:
    intact: bool
    in_backward: bool
    buckets_sent: int
    gathering: list[int]
    gathers: int
    had_second_gradient: bool
    def __init__(
        self, plan: Plan, device: Device, transport: Transport | None, rank: int, pending: int
    ) -> None: ...
    # Replaces one array for each parameter with its mean over the ranks.
    def average(self, arrays: Sequence[int], stream: int, /) -> None: ...
    def try_send_all(self, stream: int) -> bool: ...
    # The stream waits for the device's work so far, and the other way round. Any thread may call.
    def lead(self, stream: int, /) -> None: ...
    def follow(self, stream: int, /) -> None: ...
    def note_step(
        self, groups: Sequence[Hyper], settings: Sequence[tuple[str, int]], step_counts: int
    ) -> None: ...
    def take_drift(self) -> str: ...
    def step(self, step: Step, stream: int, /) -> None: ...
    def open_step(self, step: Step, stream: int, /) -> None: ...
    def gather_weights(self, step: Step, stream: int, /) -> None: ...
    def gradient_piece(self, parameter: int, /) -> Buffer: ...
    def read_gradient(self, parameter: int, to: int, stream: int, /) -> None: ...
    def sum_squares(self, table: int, stream: int, weights: bool = False) -> None: ...
    def broadcast_buffers(
        self, data: int, size: int, layout: BufferLayout, stream: int, /
    ) -> None: ...
    def barrier(self, operation: Operation, stream: int, subject: int = 0) -> None: ...
    def wait_for_weights(self, buckets: int, stream: int, /) -> None: ...
    def fail(self, reason: str, /) -> None: ...
    def check(self) -> None: ...

class TorchCalls:
    def __init__(
        self,
        *,
        tensor_type: type,
        parameter_type: type,
        strided: object,
        float32: object,
        bfloat16: object,
        float16: object,
        tensor_use_count: Callable[[Tensor], int],
        storage_handle: Callable[[Any], int],
        storage_use_count: Callable[[int], int],
        view_base: Callable[[Tensor], Tensor | None],
        will_backward_run: Callable[[Any], bool],
    ) -> None: ...

class TableCalls:
    def __init__(
        self,
        torch: TorchCalls,
        stream: Callable[[], int],
        begin: Callable[[], bool | None],
        convert: Callable[[int], Tensor | None],
        allocate: Callable[[int], Tensor],
        multiply: Callable[..., Tensor],
    ) -> None: ...

class ParameterTable:
    had_unused: bool
    def __init__(
        self,
        engine: Engine,
        parameters: Sequence[Tensor],
        layouts: Sequence[Tensor | None],
        gpu: int,
        calls: TableCalls,
    ) -> None: ...
    def set_view(self, index: int, view: Tensor, /) -> None: ...
    def make_hook(self, index: int, node: Any, /) -> Callable[[Any, Any], None]: ...
    def take_moves(self) -> bool: ...
    def find_absent(self) -> None: ...
    def reset(self) -> None: ...
    def begin_backward(self, overlap: Overlap, carried: Sequence[int], step: Step, /) -> None: ...
    def finish_backward(self) -> list[tuple[int, Tensor]]: ...

class ShardedTable(ParameterTable):
    def __init__(
        self,
        engine: Engine,
        parameters: Sequence[Tensor],
        layouts: Sequence[Tensor | None],
        gpu: int,
        calls: TableCalls,
        probe: Tensor,
    ) -> None: ...
    def result(self, index: int, /) -> Tensor: ...
    def set_result(self, index: int, result: Tensor, /) -> None: ...
    def consumed(self, index: int, /) -> Tensor: ...
    def set_consumed(self, index: int, marker: Tensor, /) -> None: ...
    def was_updated(self, index: int, /) -> bool: ...
    def find_irregular(self) -> list[int]: ...
    def find_aliased_weights(self) -> list[int]: ...
    def release_rest(self) -> list[int]: ...

COEFFICIENT_BYTES: int

class UpdateList:
    parameters: list[Tensor]
    def __init__(self, torch: TorchCalls, state: dict[Any, Any], gpu: int) -> None: ...
    def use_rates(self, parameters: list[Tensor], rates: int, /) -> None: ...
    def use_device_settings(
        self,
        rates: Sequence[int],
        loss_scale: int,
        found_inf: int,
        has_step_counts: bool,
        room: int,
        /,
    ) -> None: ...
    def add_group(
        self,
        group: int,
        parameters: Iterable[Tensor],
        keys: tuple[str, ...],
        saves_step: bool,
        wants_masters: bool,
        /,
    ) -> list[Tensor]: ...
    def add(
        self,
        group: int,
        parameter: Tensor,
        gradient: Tensor,
        step: Tensor,
        master: Tensor | None,
        state: Sequence[Tensor],
        /,
    ) -> None: ...
    def run(self, device: Device, groups: Sequence[Hyper], stream: int, /) -> None: ...

class ShardedUpdateList:
    has_candidates: bool
    def __init__(self, table: ShardedTable, members: Sequence[tuple[int, int, int]]) -> None: ...
    def forget_state(self) -> None: ...
    def add_updates(
        self,
        step: Step,
        skips_consumed: bool,
        touched: set[int],
        resolve: Callable[[int], int],
        bind: Callable[[int, int], tuple[Tensor, Sequence[int]]],
        /,
    ) -> list[Tensor]: ...
    def add_candidates(
        self,
        step: Step,
        first_group: int,
        bind: Callable[[int, int], tuple[Tensor, Sequence[int]]],
        /,
    ) -> None: ...
    def drop_unconsumed(self) -> list[int]: ...

def items_in(containers: list[Any], /) -> list[object]: ...
def has_same_items(containers: list[Any], items: list[object], /) -> bool: ...
def graph_has_node(roots: Sequence[Any], kind: type, /) -> bool: ...
