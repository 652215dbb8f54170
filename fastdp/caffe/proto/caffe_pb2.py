"""The messages and enums of caffe.proto, built as in a module that protoc has generated."""

from typing import TYPE_CHECKING, Any

from google.protobuf.internal import builder

from fastdp.formats import schema

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


DESCRIPTOR = schema.loaded(schema.descriptor())
builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
