"""No modules import each other in a circle, counting local imports and those for type checking.

`python tests/test_import_circles.py` lists the circles, with the imports that form each.
"""

import ast

from test_private_names import project_sources


def imports(sources):
    """For each module, the modules that it imports. `sources` maps a module's name to its text."""
    texts = {name.removesuffix(".__init__"): text for name, text in sources.items()}
    found = {}
    for module, text in texts.items():
        wanted = set()
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                wanted.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = node.module
                if node.level:
                    parts = [*module.split("."), *["__init__"] * (module not in sources)]
                    base = ".".join(filter(None, [*parts[: -node.level], node.module]))
                names = (f"{base}.{alias.name}" for alias in node.names)
                wanted.update(name if name in texts else base for name in names)
        found[module] = wanted.intersection(texts) - {module}
    return found


def circles(edges):
    """Each largest group of modules that all reach one another, as a sorted tuple."""
    reach = {}
    for module in edges:
        reach[module], pending = set(), [module]
        while pending:
            new = edges[pending.pop()] - reach[module]
            reach[module] |= new
            pending += new
    groups = {tuple(sorted(x for x in found if m in reach[x])) for m, found in reach.items()}
    return sorted(groups - {()})


def test_no_modules_import_each_other_in_a_circle():
    assert circles(imports(project_sources())) == []


def test_each_kind_of_import_closes_a_circle():
    sources = {
        "p.__init__": "from .a import thing",
        "p.a": "if TYPE_CHECKING:\n    from p.b import B",
        "p.b": "def f():\n    from p import c",
        "p.c": "from . import d",
        "p.d": "import os, p",
        "p.outside": "import p.a",
    }
    assert circles(imports(sources)) == [("p", "p.a", "p.b", "p.c", "p.d")]
    assert circles(imports(sources | {"p.d": "import os"})) == []


if __name__ == "__main__":
    edges = imports(project_sources())
    for group in circles(edges):
        print(f"A circle of {len(group)} modules:")
        for module in group:
            print(f"  {module} -> {', '.join(sorted(edges[module].intersection(group)))}")
