"""Writes api.md from the public names' signatures and docstrings."""

import importlib
import inspect
import re
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
ROOTS = "numflow", "numflow.estimators", "numflow.testing"
HEAD = """# API reference

Every public name, with `import numflow as nf`. A class lists the members that it adds to its public
bases. `python docs/make_api.py` writes this page from the docstrings.
"""
# Their own docstrings are those of other libraries.
BORROWED = {
    "nf.hookimpl": "pluggy's marker for a function that implements a [hookspec](hooks.md).",
    "nf.RunMetadata": "The protobuf message that describes a [traced run](profiling.md).",
    "nf.RunOptions": "The protobuf message that asks for a [trace](profiling.md) or a timeout.",
    "nf.newaxis": "`None`, which adds an axis in an index.",
    **{f"nf.{name}": f"`math.{name}`." for name in ("e", "inf", "nan", "pi")},
    **{
        f"nf.{name}": "NumPy's dtype of that name."
        for name in ("bool", "float32", "float64", "int32", "int64", "uint8")
    },
}


def modules(module, path):
    yield path, module
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from modules(value, f"{path}.{name}")


def is_own(kind):
    return kind.__module__.startswith("numflow")


def signature(function):
    """Without annotations, `self`, or the parameters that only numflow gives."""
    given = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in given if not re.match("self$|_", p.name)]
    text = str(inspect.Signature(plain))
    return re.sub(r"<(?:function |class '[\w.]+\.)(\w+)[^>]*>", r"\1", text)


def prose(value):
    """The docstring, with its `Args:` and `Attributes:` as lists."""
    text = inspect.getdoc(value) or ""
    text = re.sub(r"(?m)^(Args|Attributes):$", r"\1:\n", text)
    if sections := re.search(r"(?m)^(Args|Attributes):$", text):
        items = re.sub(r"(?m)^    ([\w, *]+): ", r"- `\1`: ", text[sections.start() :])
        text = text[: sections.start()] + re.sub(r"(?m)^ {4,}", "  ", items)
    return text


def members(kind, public):
    owners = [base for base in kind.__mro__ if is_own(base)]
    bases = [base for base in owners[1:] if base in public]
    for name, member in inspect.getmembers(kind):
        owner = next((base for base in owners if name in vars(base)), None)
        if name.startswith("_") or not owner or any(hasattr(base, name) for base in bases):
            continue
        if any(key.startswith("hypothesis") for key in getattr(member, "__dict__", ())):
            continue  # A state machine's rule, which only Hypothesis calls.
        if inspect.isfunction(member) and member.__module__.startswith("numflow"):
            yield name + signature(member), prose(member)
        elif isinstance(member, property):
            yield name, prose(member)


def entries():
    """For each module, then each of its names: the heading's level, the heading, and the text."""
    roots = ((importlib.import_module(name), name) for name in ROOTS)
    found = [
        pair for root, name in roots for pair in modules(root, re.sub("^numflow$", "nf", name))
    ]
    public = [getattr(module, name) for _, module in found for name in module.__all__]
    for path, module in found:
        yield 2, path, prose(module)
        for name in sorted(module.__all__, key=str.lower):
            value, title = getattr(module, name), f"{path}.{name}"
            if title in BORROWED:
                yield 3, title, BORROWED[title]
            elif inspect.isclass(value):
                is_made = not issubclass(value, Exception) and name not in ("Tensor", "Operation")
                call = signature(value) if is_made else ""
                bases = [base.__name__ for base in value.__bases__ if base in public]
                family = f"Extends `{bases[0]}`. " if bases else ""
                yield 3, title + call.removesuffix("()"), family + prose(value)
                yield from ((4, f"{name}.{own}", text) for own, text in members(value, public))
            elif inspect.isfunction(value):
                yield 3, title + signature(value), prose(value)
            elif not inspect.ismodule(value):
                yield 3, title, prose(value)


def page():
    parts = (f"\n{'#' * level} `{title}`\n\n{text}\n" for level, title, text in entries())
    return HEAD + "".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
