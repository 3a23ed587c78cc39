"""No package uses another's private names.

`python tests/test_private_names.py [PACKAGE ...]` lists the places that do. A package is a folder
directly under numflow/, a back end, a top-level module or a plugin.
"""

import ast
import collections
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
_EXEMPT = {"_replace", "_asdict", "_fields", "_make", "_getframe"}  # Python documents these.
_BY_TEXT = {"getattr", "hasattr", "setattr"}
# These adapt a library through parts that it does not make public. Each says why.
ADAPTERS = {
    "numflow/backends/function_keys.py",
    "numflow/backends/user_functions.py",
    "numflow/backends/cpu/llvm/jit.py",
    "numflow/backends/cpu/kernels/user_jit.py",
    "numflow/backends/cuda/codegen/jit.py",
    "numflow/backends/cuda/codegen/user_jit.py",
    "numflow/distributed/on_ray.py",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in _EXEMPT


def package_of(module):
    parts = module.split(".")
    if parts[0] != "numflow":
        return parts[0]
    is_back_end = parts[1:2] == ["backends"] and parts[2:3] in (["cpu"], ["cuda"])
    return ".".join(parts[: 3 if is_back_end else 2])


def is_own(node):
    """Whether an expression is `self`, `cls` or `super()`."""
    return ast.unparse(node) in ("self", "cls", "super()")


def definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from [node.attr] * is_own(node.value)


def attribute_uses(tree):
    """Each use of an attribute: its line, the expression that it is taken from, and its name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.lineno, node.value, node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in _BY_TEXT:
            holder, name = node.args[:2]
            if isinstance(name, ast.Constant):
                yield node.lineno, holder, name.value


def violations(sources):
    """`sources` maps a module's name to its text. Yields the module, the line and the name.

    Types are not inferred. So a private attribute of another object must be defined in the same
    module, or else in this package and no other; one of `self` must be defined in this package.
    """
    trees = {module: ast.parse(text) for module, text in sources.items()}
    defined = {module: set(definitions(tree)) for module, tree in trees.items()}
    owners = collections.defaultdict(set)
    for module, names in defined.items():
        for name in names:
            owners[name].add(package_of(module))
    for module, tree in trees.items():
        package, is_adapter = package_of(module), f"{module.replace('.', '/')}.py" in ADAPTERS
        for line, holder, name in attribute_uses(tree):
            is_local = package in owners[name] if is_own(holder) else owners[name] == {package}
            is_allowed = is_local or name in defined[module] or (is_adapter and not owners[name])
            if is_private(name) and not is_allowed:
                yield module, line, name
        for node in ast.walk(tree):
            if not isinstance(node, ast.ImportFrom) or node.level:
                continue
            # numflow's own private modules, such as `_files`, are for all of its packages.
            is_shared = node.module == "numflow" and package.startswith("numflow.")
            if package_of(node.module) != package and not is_shared:
                names = (alias.name for alias in node.names if is_private(alias.name))
                yield from ((module, node.lineno, name) for name in names)


def project_sources():
    roots = [ROOT, *ROOT.glob("plugins/*")]
    return {
        ".".join(path.relative_to(root).with_suffix("").parts): path.read_text("utf-8")
        for root in roots
        for path in root.glob("numflow*/**/*.py")
        if not path.stem.endswith("_pb2")
    }


def test_no_package_uses_anothers_private_names():
    assert list(violations(project_sources())) == []


def test_each_way_of_reaching_in_is_found():
    sources = {
        "numflow.a.one": "class A:\n    def _method(self): self._field = 1\n_NAME = 1",
        "numflow.a.two": "from numflow.a.one import _NAME\nthing._field",
        "numflow.b.one": "from numflow.a.one import _NAME\nthing._field\nself._method()\n"
        "getattr(thing, '_field')\nlock._release_save()\nrow._replace()",
    }
    found = sorted(violations(sources))
    names = ["_NAME", "_field", "_method", "_field", "_release_save"]
    assert found == [("numflow.b.one", line, name) for line, name in enumerate(names, 1)]


if __name__ == "__main__":
    for module, line, name in sorted(violations(project_sources())):
        if not sys.argv[1:] or any(f".{x}." in f".{module}." for x in sys.argv[1:]):
            print(f"{module.replace('.', '/')}.py:{line}: {name}")
