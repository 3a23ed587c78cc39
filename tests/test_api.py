"""The public API is a promise: a line of api.txt may gain optional arguments, and may never go.

After adding to the API, run this file as a script to write the list again.
"""

import inspect
import re
from pathlib import Path

import numflow
import numflow.estimators
import numflow.testing

SNAPSHOT = Path(__file__).with_name("api.txt")


def signature_of(function):
    signature = inspect.signature(function)
    plain = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    text = str(signature.replace(parameters=plain, return_annotation=signature.empty))
    return re.sub(r" at 0x\w+", "", text)


def describe(path, value):
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from describe(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{path}: {', '.join(base.__name__ for base in value.__bases__)}"
    elif hasattr(value, "DESCRIPTOR"):  # Its fields are TensorFlow's, and its methods protobuf's.
        yield path
    elif inspect.isclass(value):
        yield path + ("" if value in (numflow.Tensor, numflow.Operation) else signature_of(value))
        for name, member in inspect.getmembers(value):
            is_method = inspect.isfunction(member)
            if (getattr(member, "__module__", None) or "").startswith("sklearn"):
                continue  # These change with its version.
            if not name.startswith("_") and (is_method or isinstance(member, property)):
                yield f"{path}.{name}{signature_of(member) if is_method else ''}"
    else:
        yield path + (signature_of(value) if inspect.isfunction(value) else "")


def everything():
    extras = {"nf.testing": numflow.testing, "nf.estimators": numflow.estimators}
    return [line for root in {"nf": numflow, **extras}.items() for line in describe(*root)]


def test_the_public_api_is_as_recorded():
    assert everything() == SNAPSHOT.read_text().splitlines()


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in everything()))
