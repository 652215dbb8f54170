"""pycaffe scripts, against their results in Caffe 1.0."""

import pytest
from google.protobuf import text_format

import fastdp.caffe as caffe
from fastdp import aliases
from fastdp.caffe.proto import caffe_pb2
from tests.caffe import scripts
from tests.netfile.test_recorded import differences, recorded

pytestmark = pytest.mark.usefixtures("in_data_folder", "own_import_path")


@pytest.mark.parametrize("name", scripts.SCRIPTS)
def test_a_script_gives_caffes_results(name, mode):
    ours = scripts.SCRIPTS[name](caffe)
    assert not (found := differences(ours, recorded("scripts")[name])), "\n".join(found)


def test_net_spec_and_coord_map_write_caffes_nets():
    aliases.provide()
    ours, theirs = (
        [text_format.Parse(text, caffe_pb2.NetParameter()) for text in texts]
        for texts in (scripts.specified_nets(caffe), recorded("scripts")["specified"])
    )
    assert ours == theirs and len(ours[0].layer) > 10


def test_every_type_of_caffe_is_here():
    assert set(recorded("scripts")["types"]) < set(caffe.layer_type_list())
