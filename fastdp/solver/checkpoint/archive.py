"""Nested dicts and lists of tensors and plain values, as one safetensors file with a checksum.

Each tensor is stored under its path, such as "model/fc.weight". The rest is JSON in the file's
metadata, with {"$tensor": name} where a tensor belongs.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from fastdp import files
from fastdp.errors import DamagedError, InputError
from fastdp.messages import printable, quoted

VERSION = 1

_VERSION_KEY, _TREE_KEY, _CHECKSUM_KEY = "fastdp.version", "fastdp.tree", "fastdp.sha256"
_TENSOR = "$tensor"


def write(path: Path, tree: Mapping[str, Any]) -> None:
    files.write_atomically(path, to_bytes(tree))


def to_bytes(tree: Mapping[str, Any]) -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    text = json.dumps(_split(tree, "", tensors))
    # safetensors takes neither strides nor tensors that share memory, as tied weights do.
    storages = set()
    for name, tensor in tensors.items():
        dense = tensor.detach().cpu().contiguous()
        storage = dense.untyped_storage().data_ptr()
        tensors[name] = dense.clone() if storage in storages else dense
        storages.add(storage)
    metadata = {
        _VERSION_KEY: str(VERSION),
        _TREE_KEY: text,
        _CHECKSUM_KEY: _checksum(text, tensors),
    }
    return safetensors.torch.save(tensors, metadata)


def check_storable(tree: Mapping[str, Any]) -> None:
    _split(tree, "", {})


def recognises(path: Path) -> bool:
    """Whether the file begins as safetensors do: a little-endian 64-bit length, then JSON."""
    return files.read(path, 9)[4:] == b"\0\0\0\0{"


def read(path: Path) -> dict[str, Any]:
    """A safetensors file from elsewhere comes back as {"model": its tensors}."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            # Copies: the originals are mapped from the file, and change when it does.
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (safetensors.SafetensorError, OSError) as error:
        raise _damaged(path, error) from None
    return _joined(metadata, tensors, path)


def from_bytes(data: bytes, path: Path) -> dict[str, Any]:
    """`path` is the file that the bytes were a part of."""
    try:
        tensors = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from None
    # The library gives the metadata only of files.
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return _joined(header.get("__metadata__", {}), tensors, path)


def _damaged(path: Path, error: Exception) -> DamagedError:
    return DamagedError(f"{files.shown(path)} is cut short or damaged ({printable(str(error))}).")


def _joined(
    metadata: Mapping[str, str], tensors: dict[str, torch.Tensor], path: Path
) -> dict[str, Any]:
    if not any(key.startswith("fastdp.") for key in metadata):
        return {"model": tensors}
    version, text = metadata.get(_VERSION_KEY, ""), metadata.get(_TREE_KEY, "")
    if version.isdecimal() and int(version) > VERSION:
        raise InputError(
            f"{files.shown(path)} has format version {version}, and this fastdp reads up to "
            f"{VERSION}. Upgrade fastdp."
        )
    if version != str(VERSION) or metadata.get(_CHECKSUM_KEY) != _checksum(text, tensors):
        raise DamagedError(f"{files.shown(path)} is damaged: its checksum does not match.")
    tree: dict[str, Any] = json.loads(
        text, object_hook=lambda node: tensors[node[_TENSOR]] if _TENSOR in node else node
    )
    return tree


def _split(node: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Moves the tensors of `node` into `tensors`, and returns what JSON can hold exactly."""
    if isinstance(node, torch.Tensor) and node.layout == torch.strided:
        name = path.removeprefix("/")
        while name in tensors:
            name += "_"
        tensors[name] = node
        return {_TENSOR: name}
    if isinstance(node, Mapping) and all(isinstance(k, str) and k != _TENSOR for k in node):
        return {key: _split(value, f"{path}/{key}", tensors) for key, value in node.items()}
    if isinstance(node, list):
        return [_split(item, f"{path}/{index}", tensors) for index, item in enumerate(node)]
    if node is None or isinstance(node, bool | int | float | str):
        return node
    raise InputError(
        f"A snapshot cannot hold {quoted(path[1:])}, a {type(node).__name__}. Use dense tensors, "
        "numbers, strings, lists, and dicts with string keys."
    )


def _checksum(text: str, tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The elements in row-major order, for any dtype."""
    flat = tensor.detach().cpu().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data
