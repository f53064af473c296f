"""Only `_compat` uses another library's private names or looks at a caller's frame."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

import liveloader

ROOT = Path(liveloader.__file__).parent
TREES = {
    path.relative_to(ROOT): ast.parse(path.read_text("utf-8"))
    for path in sorted(ROOT.rglob("*.py"))
}
OUTSIDE = {path: tree for path, tree in TREES.items() if path.parts[0] != "_compat"}
# These are documented, in spite of the underscore.
PUBLIC = {"_replace", "_fields", "_field_defaults", "_asdict", "_make", "_exit"}
# No library's attributes: two standard modules, a pandas column, and a key of our older pickles.
# Also the prefix of a mangled symbol.
LOOKALIKES = {"_io", "_thread", "__index_level_", "_runtime", "_Z"}
FRAMES = re.compile(
    r"_getframe|currentframe|(extract|walk)_(stack|tb)|tb_frame|f_(back|locals|globals)"
)


def is_private(name: str) -> bool:
    return bool(re.fullmatch(r"_\w+", name)) and not name.endswith("__") and name not in PUBLIC


def defined_names(tree: ast.AST) -> Iterator[str]:
    """Yield the names that a module defines. Setting another object's attribute defines none."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Name(id=name, ctx=ast.Store())
            ):
                yield name
            case ast.Attribute(value=ast.Name(id="self" | "cls"), attr=name, ctx=ast.Store()):
                yield name


def used_names(node: ast.AST) -> list[str]:
    """Return the names that a node reaches for in a module or an object."""
    match node:
        case ast.Import(names=names):
            return [
                part
                for name in names
                if not name.name.startswith("liveloader")
                for part in name.name.split(".")
            ]
        case ast.ImportFrom(module=str(module), names=names, level=0) if not module.startswith(
            "liveloader"
        ):
            return [*module.split("."), *(name.name for name in names)]
        case ast.Attribute(attr=name):
            return [name]
        # A string reaches a name by way of getattr(), vars(), attrgetter() or a table of names.
        case ast.Constant(value=str(text)) if re.fullmatch(r"[\w.]+", text):
            return [] if text.startswith(("liveloader", "_liveloader")) else text.split(".")
    return []


def offences(tree: ast.AST, defined: set[str]) -> list[str]:
    found = []
    for node in ast.walk(tree):
        imported = isinstance(node, ast.Import | ast.ImportFrom)
        names = used_names(node)
        walks = isinstance(node, ast.Attribute | ast.ImportFrom) and re.search(
            r"^inspect\.stack$|^from inspect import .*\bstack\b", ast.unparse(node)
        )
        found += [f"{node.lineno}: inspect.stack"] if walks else []
        found += [
            f"{node.lineno}: {name}"
            for name in names
            if FRAMES.fullmatch(name) or (is_private(name) and (imported or name not in defined))
        ]
    return found


def our_names() -> set[str]:
    modules = {part.removesuffix(".py") for path in TREES for part in path.parts}
    return (
        {name for tree in OUTSIDE.values() for name in defined_names(tree)} | modules | LOOKALIKES
    )


def test_only_compat_uses_private_names_and_frames():
    defined = our_names()
    found = [f"{path}:{each}" for path, tree in OUTSIDE.items() for each in offences(tree, defined)]
    assert not found, "Move these into liveloader._compat:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.utils.data._utils import worker",
        "from torch import _own",
        "trainer._theirs = 1",
        "getattr(sampler, '_theirs', None)",
        "vars(loader)['_theirs']",
        "attrgetter('loop._theirs')",
        "sys._getframe(1)",
        "frame.f_back",
        "inspect.stack()",
        "from inspect import stack",
        "from inspect import currentframe",
    ],
)
def test_each_kind_of_use_is_found(code):
    assert offences(ast.parse(code), {"_own"})


def test_our_own_names_and_documented_ones_are_allowed():
    code = "from ._util import _x; a._own; row._replace(); os._exit(1); a.__dict__; torch.stack(b)"
    assert not offences(ast.parse(code), {"_own"})
