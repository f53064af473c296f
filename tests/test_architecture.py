"""The source has the structure that docs/architecture.md describes."""

import ast
import collections
import graphlib
import re

from helpers import TESTS

from liveloader._kernels.sources import _IMPORTED

SOURCE = TESTS.parent / "src" / "liveloader"
PAGE = (TESTS.parent / "docs" / "architecture.md").read_text()


def name_of(path):
    parts = path.relative_to(SOURCE).with_suffix("").parts
    return parts[:-1] if parts[-1] == "__init__" else parts


PATHS = {name_of(path): path for path in SOURCE.rglob("*.py")}
TREES = {name: ast.parse(path.read_text()) for name, path in PATHS.items()}


def imports_of(module):
    """Our modules that this imports: anywhere, so also in functions and under TYPE_CHECKING."""
    package = module if PATHS[module].name == "__init__.py" else module[:-1]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package[: len(package) - node.level + 1]
            base += tuple(node.module.split(".")) if node.module else ()
            for alias in node.names:
                yield (*base, alias.name) if (*base, alias.name) in PATHS else base


def libraries_of(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_no_module_is_part_of_an_import_cycle():
    graph = {module: set(imports_of(module)) for module in PATHS}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(PATHS)


def test_a_package_imports_only_those_above_it_in_the_table():
    layers = re.findall(r"^\| `(_\w+)(?:\.py)?` \|", PAGE, re.M)
    assert set(layers) == {module[0] for module in PATHS if module} - {"__main__"}
    upwards = {
        (module, imported)
        for module in PATHS
        for imported in imports_of(module)
        if module[:1] not in ((), ("__main__",))
        and layers.index(imported[0]) > layers.index(module[0])
    }
    assert upwards == set()


def test_only_the_kernels_import_numba_and_nothing_imports_itself_by_name():
    importers = collections.defaultdict(set)
    for module in PATHS:
        for library in libraries_of(module):
            importers[library].update(module[:1])
    assert importers["numba"] <= {"_kernels", "_compat"}
    assert importers["torchvision"] <= {"_transforms", "_fetch", "_compat"}
    assert "liveloader" not in importers


def test_stored_kernels_are_hashed_with_every_folder_that_they_import():
    imported = collections.defaultdict(set)
    for module in (module for module in PATHS if module[:1] == ("_kernels",) and module[2:]):
        others = {name[1] for name in imports_of(module) if name[0] == "_kernels" and name[2:]}
        imported[module[1]] |= others - {module[1]}
    assert {own: tuple(sorted(others)) for own, others in imported.items() if others} == _IMPORTED


def private_members(*modules):
    """The names with one underscore that the classes of these modules define."""
    for kind in (n for m in modules for n in ast.walk(TREES[m]) if isinstance(n, ast.ClassDef)):
        for node in ast.walk(kind):
            stored = isinstance(getattr(node, "ctx", None), ast.Store)
            if isinstance(node, ast.FunctionDef) or stored:
                name = vars(node).get("name") or vars(node).get("attr") or vars(node).get("id", "")
                if re.fullmatch(r"_[a-z]\w*", name):
                    yield name


def test_nothing_outside_the_loaders_package_touches_its_private_members():
    inside = [module for module in PATHS if module[:1] == ("_loader",)]
    members = set(private_members(*inside))
    assert {"_session", "_options", "_set_options"} <= members
    foreign = {module: members - set(private_members(module)) for module in PATHS}
    touched = {
        (module, node.attr)
        for module in PATHS.keys() - set(inside)
        for node in ast.walk(TREES[module])
        if isinstance(node, ast.Attribute)
        and node.attr in foreign[module]
        and module[0] != "_compat"  # there they are other libraries' names
    }
    assert touched == set()


def test_no_class_name_stands_twice():
    names = collections.Counter(
        node.name.lstrip("_")
        for tree in TREES.values()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_every_module_has_a_docstring():
    assert [module for module, tree in TREES.items() if not ast.get_docstring(tree)] == []


def test_the_page_names_only_files_that_exist():
    named = re.findall(r"`(_\w+/[\w/]+\.py)`", PAGE)
    assert len(named) > 30
    assert [name for name in named if not (SOURCE / name).exists()] == []
