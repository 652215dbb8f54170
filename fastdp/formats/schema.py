"""The messages of caffe.proto, as protobuf classes."""

from importlib import resources
from typing import Any


def descriptor() -> Any:
    """A new FileDescriptorProto of caffe.proto, which the caller may change."""
    # protobuf is imported late throughout, to keep `import fastdp` quick.
    from google.protobuf import descriptor_pb2

    compiled = resources.files("fastdp.formats").joinpath("caffe.binpb").read_bytes()
    return descriptor_pb2.FileDescriptorSet.FromString(compiled).file[0]


def loaded(file: Any) -> Any:
    """The FileDescriptor of a FileDescriptorProto."""
    from google.protobuf import descriptor_pool

    # A pool of our own can't clash with a real caffe_pb2 in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool.FindFileByName(file.name)


def classes(file: Any) -> dict[str, Any]:
    """The class of each message in a FileDescriptorProto, by name."""
    from google.protobuf import message_factory

    messages = loaded(file).message_types_by_name
    return {name: message_factory.GetMessageClass(found) for name, found in messages.items()}
