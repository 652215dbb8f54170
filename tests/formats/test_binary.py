"""Caffe's binary files, as other programs write them."""

import numpy as np
import pytest

from fastdp.errors import DamagedError
from fastdp.formats import binary, schema

CAFFE = schema.classes(schema.descriptor())


def model_file(tmp_path, blob, more=b""):
    """A net of one layer, with the bytes `more` among that layer's fields."""
    layer = CAFFE["LayerParameter"](blobs=[blob]).SerializeToString() + more
    (path := tmp_path / "a.caffemodel").write_bytes(b"\xa2\x06" + bytes([len(layer)]) + layer)
    return path


def test_a_forks_field_and_a_name_that_is_not_utf8_do_no_harm(tmp_path):
    name, text_at_the_number_of_swish_param = b"\x0a\x02a\xff", b"\x9a\x09\x03MKL"
    blob = {"shape": {"dim": [2]}, "data": [1, 2]}
    path = model_file(tmp_path, blob, name + text_at_the_number_of_swish_param)
    (layer,) = binary.read_model(path)
    assert (layer.name, layer.blobs[0].tolist()) == ("a\ufffd", [1, 2])


@pytest.mark.parametrize("shape", [[2], [-1, -1], [1] * 70], ids=["size", "sign", "axes"])
def test_a_blob_of_an_impossible_shape(tmp_path, shape):
    with pytest.raises(DamagedError, match="contradicts its shape"):
        binary.read_model(model_file(tmp_path, {"shape": {"dim": shape}, "data": [1]}))


def test_what_is_written_follows_the_schema(tmp_path):
    blobs = [np.arange(6, dtype=np.float32).reshape(2, 3).T, np.array(0.1)]
    binary.write_model(path := tmp_path / "a.caffemodel", [binary.Layer("fc", "Scale", blobs)])
    first, second = {"shape": {"dim": [3, 2]}, "data": [0, 3, 1, 4, 2, 5]}, {"double_data": [0.1]}
    layer = {"name": "fc", "type": "Scale", "blobs": [first, second | {"shape": {}}]}
    Net = CAFFE["NetParameter"]
    assert Net.FromString(path.read_bytes()) == Net(layer=[layer])
