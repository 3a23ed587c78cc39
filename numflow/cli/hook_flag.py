"""Parsing the flag `--hook NAME:KEY=VALUE,...`, and making the hook that it names."""

from __future__ import annotations

import argparse
import ast
import inspect
import os
import re
from typing import Any

from numflow.hooks import named

_TEXT_NAME = r"(^|_)(dir|directory|logdir|folder|path|file|filename|name|tag|prefix|monitor)$"


class HookSettings(dict[str, Any]):
    """A hook's settings as Python would read them. `texts` has them as they were typed."""

    def __init__(self, texts: dict[str, str]) -> None:
        super().__init__({key: _literal(text) for key, text in texts.items()})
        self.texts = texts


def parse(text: str) -> tuple[str, HookSettings]:
    """Splits the flag's value into the hook's name and its settings."""
    name, _, rest = text.partition(":")
    texts = {}
    for pair in re.split(r"[,:]\s*(?=\w+=)", rest) if rest else ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"expected name:key=value,key=value, not {text!r}")
        if key.strip() in texts:
            raise argparse.ArgumentTypeError(f"give {key.strip()} only once, in {text!r}")
        texts[key.strip()] = value
    return name, HookSettings(texts)


def create(name: str, settings: HookSettings) -> Any:
    """Makes the hook. A value stays text if the factory's parameter takes text."""
    parameters = inspect.signature(named.factory(name)).parameters
    options = dict(settings)
    for key, value in settings.items():
        types = _types(parameters.get(key), key)
        if types & {"str", "Path", "PathLike"} and not _is_one_of(value, types):
            options[key] = settings.texts[key]
    return named.create(name, **options)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def _types(parameter: inspect.Parameter | None, name: str) -> set[str]:
    """Names the types that a parameter takes, judging by its annotation, default or name."""
    if parameter is not None and parameter.annotation is not parameter.empty:
        text = inspect.formatannotation(parameter.annotation).replace("Optional[", "None|")
        text = re.sub(r"\b(?!Union|Annotated)(\w+)\[[^]]*\]", r"\1", text)  # list[str] is a list.
        return set(re.findall(r"\w+", text))
    default = parameter.default if parameter else inspect.Parameter.empty
    if default is None or default is inspect.Parameter.empty:
        return {"str", repr(default)} if re.search(_TEXT_NAME, name) else set()
    return {"str"} if isinstance(default, str | os.PathLike) else set()


def _is_one_of(value: Any, types: set[str]) -> bool:
    kind = "None" if value is None else type(value).__name__
    is_sequence = kind in ("list", "tuple") and types & {"Sequence", "Iterable", "Collection"}
    return kind in types or (kind == "int" and "float" in types) or bool(is_sequence)
