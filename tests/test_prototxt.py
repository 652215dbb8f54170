"""The prototxt reader on a schema of its own, against protobuf's parser."""

import pytest
from google.protobuf import text_format

from fastdp import FastdpError, prototxt
from fastdp.proto_schema import message_classes, repeated

Net = message_classes(
    {
        "Pool": {1: ("size", "uint32"), 2: ("method", "Method"), 3: ("ratio", "float32")},
        "Layer": {1: ("name", str), 2: ("pool", "Pool"), 3: ("dim", repeated("int64"))},
        "Net": {1: ("layer", repeated("Layer")), 2: ("raw", bytes), 3: ("on", bool)},
    },
    {"Method": ("MAX", "AVE")},
)["Net"]


@pytest.mark.parametrize(
    "text",
    [
        'layer { name: "a" "b" pool { size: 0x10 method: AVE ratio: .5f } } on: t',
        "layer: [{ dim: [1,2, -3] }, < pool {} dim: [] dim: 010 >]; raw: 'x',",
        "layer{dim:1,dim:2;name:'it\\'s \\x41 # \\\\'}#c\nlayer\n{\npool\n{method:1}}",
    ],
)
def test_what_protobuf_accepts_means_the_same(text):
    fields, expected = prototxt.parse(text, "net"), text_format.Parse(text, Net())
    assert prototxt.fill(Net(), fields) == expected
    assert text_format.Parse(prototxt.to_text(fields), Net()) == expected


def test_fields_know_their_lines_and_a_string_needs_no_quotes():
    _, layer = prototxt.parse("on: 1\r\n\r\nlayer {\r\n name: ../a-b/c.1 }", "net")
    assert (layer.place, layer.values[0][0].place) == ("net:3", "net:4")
    assert prototxt.fill(Net(), [layer]).layer[0].name == "../a-b/c.1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("layer { pool { size: -1 } }", "size: .* at least 0"),
        ("layer { dim: [1 2] }", "dim: expected a comma"),
        ("layer { dim: [1,", "dim: has no value"),
        ("layer: 3", "layer: takes a block"),
        ("layer { } }", 'unexpected "}"'),
        ("layer { >", 'unexpected ">"'),
        ('layer { name: "a\\" }', "name: a quote is never closed"),
        ('layer { name: "\\xff" }', "name: .* not valid UTF-8"),
    ],
)
def test_fault_names_its_line(text, message):
    with pytest.raises(FastdpError, match=f"^net:2: {message}"):
        prototxt.fill(Net(), prototxt.parse(f"on: true\n{text}", "net"))
