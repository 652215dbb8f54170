"""Imports and includes point one way, and torch's private names stay in one file."""

import ast
import graphlib
import re

import pytest
import torch

from tests.programs import ROOT

# Lowest first. A module belongs to the longest name that it starts with, and may import its own
# layer and those before it. "fastdp" holds the small modules that every layer shares.
LAYERS = [
    "fastdp",
    "fastdp.launch",
    "fastdp.parallel.options",
    "fastdp.parallel.peers",
    "fastdp.parallel",
    "fastdp.parallel.sharding",
    "fastdp.parallel.averaging",
    "fastdp.parallel.wrapper",
    "fastdp.data",
    "fastdp.monitor",
    "fastdp.dropin",
    "fastdp.formats",
    "fastdp.netfile",
    "fastdp.solver.config",
    "fastdp.solver.checkpoint",
    "fastdp.solver",
    "fastdp.caffe",
    "fastdp.bench",
    "fastdp.compare",
    "fastdp.cli",
    "fastdp.old_pickles",
]
ENTRY_POINTS = {"fastdp", "fastdp.__main__"}
OF_THE_STANDARD_LIBRARY = {"_current_frames", "_exit", "_getframe", "_replace"}
MAY_INCLUDE = {
    "rules": {"rules"},
    "core": {"rules", "core"},
    "cpu": {"rules", "core", "cpu"},
    "cuda": {"rules", "core", "cuda"},
    "bindings": {"rules", "core", "cpu", "cuda", "bindings"},
}


@pytest.fixture(scope="module")
def modules():
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
            path.read_text()
        )
        for path in (ROOT / "fastdp").rglob("*.py")
    }


@pytest.fixture(scope="module")
def imports(modules):
    """The modules of fastdp that each one imports, inside functions too."""

    def imported_by(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, "imports are absolute"
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    yield inner if inner in modules or inner == "fastdp._C" else node.module

    return {name: set(imported_by(tree)) & modules.keys() for name, tree in modules.items()}


def layer_of(module):
    around = [name for name in LAYERS if f"{module}.".startswith(f"{name}.")]
    return LAYERS.index(max(around, key=len))


def test_no_module_imports_from_a_higher_layer(imports):
    wrong = [
        (module, other)
        for module in imports.keys() - ENTRY_POINTS
        for other in imports[module]
        if other in ENTRY_POINTS or layer_of(other) > layer_of(module)
    ]
    assert not wrong


def test_no_module_of_caffes_side_imports_a_higher_one_by_a_string(modules):
    """`importlib.import_module("fastdp.caffe")` would hide a cycle from the other tests."""
    wrong = [
        (module, node.value)
        for module, tree in modules.items()
        if module.startswith(("fastdp.formats", "fastdp.netfile", "fastdp.solver"))
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in modules.keys() - ENTRY_POINTS
        if layer_of(node.value) > layer_of(module)
    ]
    assert not wrong


def test_formats_need_no_torch(modules, imports):
    needed = {module for module in modules if module.startswith("fastdp.formats")}
    while more := {other for module in needed for other in imports[module]} - needed:
        needed |= more
    statements = [
        ast.unparse(node)
        for module in needed
        for node in ast.walk(modules[module])
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert statements and not [line for line in statements if re.search(r"torch|\b_C\b", line)]


def test_imports_have_no_cycle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_native_code_includes_only_lower_folders(folder):
    text = "".join(path.read_text() for path in (ROOT / "csrc" / folder).iterdir())
    included = set(re.findall(r'#include "(\w+)/', text))
    assert included and included <= MAY_INCLUDE[folder]
    if folder in ("rules", "core", "cpu"):
        assert not re.findall(r"#include <(?:pybind11|Python|nccl|cuda_runtime)", text)


def test_only_torch_compat_uses_private_names_of_torch(modules):
    def is_private(name):
        return name.startswith("_") and not name.endswith("__") and name != "_"

    def names_in(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "torch":
                yield from (*node.module.split("."), *(alias.name for alias in node.names))
            elif isinstance(node, ast.Attribute):
                owner = ast.unparse(node.value)
                if owner not in ("self", "cls") or hasattr(torch.nn.Module(), node.attr):
                    yield node.attr

    def defined_in(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                yield node.name
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                yield ast.unparse(node).removeprefix("self.")

    others = {name for tree in modules.values() for name in defined_in(tree)}
    others |= OF_THE_STANDARD_LIBRARY
    used = {
        (module, name)
        for module, tree in modules.items()
        for name in names_in(tree)
        if module != "fastdp.torch_compat" and is_private(name) and name not in others
    }
    assert not used
