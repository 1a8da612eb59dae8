"""Other libraries' private names are used in ``rollout/internals`` alone."""

import ast
import re

import pytest

from tests.source_files import FILES

PRIVATE = re.compile(r"_[a-zA-Z]\w*[a-zA-Z0-9]|_[a-zA-Z]")


def private_names(source):
    """Private attributes of anything but ``self``, and private names in imports and in strings."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self" | "session")):  # our own
                continue
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
                continue
            case ast.Attribute(value=ast.Name(id="os"), attr="_exit"):  # public, despite its name
                continue
            case ast.Attribute(attr="_replace"):  # so is this, of a NamedTuple
                continue
            case ast.Attribute(attr=name) if name not in own:
                names = [name]
            case ast.Call(
                func=ast.Name(id="getattr" | "hasattr"), args=[_, ast.Constant(name), *_]
            ):
                names = [name]
            case ast.ImportFrom(module=module, names=aliases):
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Import(names=aliases):
                names = [piece for alias in aliases for piece in alias.name.split(".")]
            case _:
                continue
        yield from filter(PRIVATE.fullmatch, names)


def test_no_other_module_uses_a_private_name():
    outside = {name: path for name, path in FILES.items() if ".internals." not in name}
    found = {name: list(private_names(path.read_text())) for name, path in outside.items()}
    assert {name: each for name, each in found.items() if each} == {}


@pytest.mark.parametrize(
    "source",
    ["x._modules", "torch._dynamo.reset()", "from a._b import c", "hasattr(x, '_is_flat_param')"],
)
def test_that_check_finds_one(source):
    assert list(private_names(source))
