"""Imports point one way, also those inside functions."""

import ast
from graphlib import TopologicalSorter

from tests.source_files import FILES, ROOT

# From the top down. A part may import from its own level, and from those below.
LEVELS = [
    "recipes",
    "offline",
    "config",
    "__init__ compat trainer",
    "agents",
    "algorithms rewards",
    "data hub tools fitting",
    "api",
    "scoring server",
    "engine",
    "cache environments losses logger",
    "kernels terminal usercode",
    "models result evaluation",
    "distributed files",
    "advantages masks schema errors internals",
]
# Who alone may know each library.
OWNERS = {
    "torchtune": "models.torchtune. internals.torchtune",
    "peft": "models.transformers.",
    "omegaconf": "config.",
    "datasets": "data. config.fit",
    "wandb": "logger",
    "starlette": "server.http",
    "numba": "kernels.",
    "triton": "kernels.",
}


def imports(module):
    """Ours by their key in ``FILES``, and other libraries by their name."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{module} has a relative import"
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
                tries = [x for y in (name, name.rpartition(".")[0]) for x in (y, f"{y}.__init__")]
                yield next((x for x in tries if x in FILES), name.partition(".")[0])


def part(module):
    return module.split(".")[1]


GRAPH = {module: set(imports(module)) for module in FILES}


def test_no_module_imports_from_a_level_above_its_own():
    depth = {name: index for index, names in enumerate(LEVELS) for name in names.split()}
    assert depth.keys() == set(map(part, FILES))
    pairs = [(a, b) for a, imported in GRAPH.items() for b in imported if b in FILES]
    assert ("rollout.engine.session", "rollout.engine.loop") in pairs
    assert [(a, b) for a, b in pairs if depth[part(b)] < depth[part(a)]] == []


def test_there_is_no_cycle():
    TopologicalSorter(GRAPH).prepare()


def test_no_two_parts_import_each_other():
    graph = {name: set() for name in map(part, FILES)}
    for module, imported in GRAPH.items():
        graph[part(module)] |= {part(x) for x in imported if x in FILES} - {part(module)}
    TopologicalSorter(graph).prepare()


def test_each_library_is_known_to_few():
    for library, owners in OWNERS.items():
        users = [module.removeprefix("rollout.") for module in GRAPH if library in GRAPH[module]]
        assert users, library
        assert [x for x in users if not x.startswith(tuple(owners.split()))] == [], library


def test_only_the_engine_sees_a_row_and_only_the_session_drives_the_loop():
    def users(name):
        return {x.removeprefix("rollout.") for x in GRAPH if f"rollout.engine.{name}" in GRAPH[x]}

    assert {module.partition(".")[0] for module in users("row")} == {"engine"}
    assert users("loop") | users("pipelining") == {"engine.session", "engine.pipelining"}


def test_the_wheel_lists_every_package():
    packages = {module.removesuffix(".__init__") for module in FILES if "__init__" in module}
    listed = (ROOT / "pyproject.toml").read_text()
    assert [name for name in packages if f'    "{name}",' not in listed] == []
