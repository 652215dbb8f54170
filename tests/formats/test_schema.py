"""caffe.proto: against its compiled form, against Caffe's own, and against SolverConfig."""

import dataclasses
import json
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2
from grpc_tools import protoc

from fastdp import SolverConfig
from fastdp.formats import schema
from fastdp.formats.block import Block
from fastdp.solver.config import fields, forks

CAFFE = schema.classes(schema.descriptor())
RECORDED = Path(__file__).parent / "data" / "caffe_1.0_schema.json"


def facts(classes):
    """By message and field: number, type, whether it repeats and is packed, default, choices."""

    def of(field):
        named = field.message_type or field.enum_type
        kind = named.full_name if named else field.type
        default = None if field.is_repeated or field.message_type else str(field.default_value)
        choices = {x.name: x.number for x in field.enum_type.values} if field.enum_type else None
        return [field.number, kind, field.is_repeated, field.is_packed, default, choices]

    return {
        f"{name}.{field.name}": of(field)
        for name, message in classes.items()
        for field in message.DESCRIPTOR.fields
    }


def test_the_compiled_schema_is_that_of_the_proto_file(tmp_path):
    folder, out = Path(schema.__file__).parent, tmp_path / "caffe.binpb"
    assert not protoc.main(["protoc", f"-I{folder}", f"--descriptor_set_out={out}", "caffe.proto"])
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file
    assert compiled == schema.descriptor(), "Run: make schema"


def test_every_field_of_caffe_is_the_same_here():
    """The record is `facts` of the descriptor in Caffe 1.0's caffe_pb2."""
    recorded, ours = json.loads(RECORDED.read_text()), facts(CAFFE)
    assert {name: ours.get(name) for name in recorded} == recorded
    assert {name for name in ours.keys() - recorded.keys() if ours[name][0] < 20000} == {
        "ClipParameter.max",
        "ClipParameter.min",
        "LayerParameter.clip_param",
        "LayerParameter.swish_param",
        "PoolingParameter.round_mode",
        "SolverParameter.weights",
        "SwishParameter.beta",
    }


@pytest.mark.parametrize("name", fields.field_types())
def test_a_solver_config_has_the_default_of_the_schema(name):
    ours, default = getattr(SolverConfig(), name), getattr(Block("SolverParameter"), name)
    if name == "device_id":
        assert ours == CAFFE["SolverParameter"]().device_id
    elif ours is None:  # told apart from any value that a file can give
        assert default == "" or name in ("train_state", "solver_mode")
    else:
        assert ours == default and isinstance(ours, type(default))


def test_a_solver_config_has_every_field_of_caffe_and_its_choices():
    message = CAFFE["SolverParameter"].DESCRIPTOR
    of_caffe = {field.name for field in message.fields if field.number < 20000}
    assert of_caffe - {field.name for field in dataclasses.fields(SolverConfig)} == {"solver_type"}
    assert forks.SWITCHES.keys() == {x.name for x in message.fields if 20400 < x.number < 20500}
    for name in ("solver_mode", "snapshot_format"):
        assert fields.CHOICES[name] == tuple(
            x.name for x in message.fields_by_name[name].enum_type.values
        )


def test_a_random_seed_has_64_bits():
    assert SolverConfig.from_text(f"random_seed: {2**63 - 1}").random_seed == 2**63 - 1
