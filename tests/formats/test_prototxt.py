"""The prototxt reader on a schema of its own, against protobuf's parser."""

import pytest
from google.protobuf import descriptor_pb2, text_format

from fastdp import FastdpError
from fastdp.formats import prototxt, schema

SCHEMA = """
name: "test.proto"
enum_type { name: "Method" value [{ name: "MAX" number: 0 }, { name: "AVE" number: 1 }] }
message_type {
  name: "Pool"
  field { name: "size" number: 1 type: TYPE_UINT32 }
  field { name: "method" number: 2 type: TYPE_ENUM type_name: ".Method" }
  field { name: "ratio" number: 3 type: TYPE_FLOAT }
}
message_type {
  name: "Layer"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "pool" number: 2 type: TYPE_MESSAGE type_name: ".Pool" }
  field { name: "dim" number: 3 type: TYPE_INT64 label: LABEL_REPEATED }
}
message_type {
  name: "Net"
  field { name: "layer" number: 1 type: TYPE_MESSAGE type_name: ".Layer" label: LABEL_REPEATED }
  field { name: "raw" number: 2 type: TYPE_BYTES }
  field { name: "on" number: 3 type: TYPE_BOOL }
}
"""
Net = schema.classes(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))["Net"]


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
