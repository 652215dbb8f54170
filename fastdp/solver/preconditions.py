"""What a Solver checks before it starts: its arguments, and that all ranks have one config."""

from fastdp.errors import InputError
from fastdp.solver.config import SolverConfig
from fastdp.solver.config.fields import field_types
from fastdp.solver.group import Call, SolverGroup
from fastdp.solver.net import Net

# These may differ from one rank, or one machine, to the next.
_LOCAL_FIELDS = ("net", "train_net", "weights", "snapshot_prefix", "device_id", "random_seed")


def check_arguments(config: SolverConfig, net: Net | None) -> None:
    if not isinstance(config, SolverConfig):
        raise InputError(
            f"config is a {type(config).__name__}. Pass a SolverConfig, such as "
            "SolverConfig.from_file(path)."
        )
    if net is not None and not isinstance(net, Net):
        raise InputError(f"net is a {type(net).__name__}. Pass fastdp.Net(model=, loss=, train=).")


def check_same_config(group: SolverGroup, config: SolverConfig, iteration: int) -> None:
    """Collective."""

    def explain(first: str, rank: int, theirs: str) -> InputError:
        return InputError(
            f"{first} on rank 0 and {theirs.partition(' is ')[2]} on rank {rank}. Give every rank "
            "the same solver file."
        )

    shared = [name for name in field_types() if name not in _LOCAL_FIELDS]
    group.all_gather_scalars(Call.START, iteration)
    group.ranks.require_same([f"{name} is {getattr(config, name)!r}" for name in shared], explain)
