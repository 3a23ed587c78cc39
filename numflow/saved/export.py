"""`nf.export_onnx`, which writes a saved model as an ONNX file."""

from __future__ import annotations

import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open

from numflow import _files
from numflow.errors import FailedPreconditionError
from numflow.runtime.checkpoints.file_format import as_path, is_model
from numflow.saved.model import SavedModel, read


def _is_safetensors(file: Path) -> bool:
    try:
        with safe_open(file, "numpy"):
            return True
    except SafetensorError:
        return False


def export_onnx(model: SavedModel | str | os.PathLike[str], file: str | os.PathLike[str]) -> None:
    """Writes a saved model, or the one at a path, as an ONNX file. It needs the `onnx` extra.

    Sizes that are `None` stay open. The model's `preprocessing` goes in the metadata, as JSON.
    """
    try:
        from onnx import helper
    except ImportError as error:
        raise FailedPreconditionError(
            f"ONNX export needs the extra: pip install 'numflow-engine[onnx]' ({error})."
        ) from None
    from numflow.saved import onnx_graph, writing

    target = as_path(file)
    decoded = model._decoded if isinstance(model, SavedModel) else read(model).decode()
    decoded = writing.folded(decoded)
    result = helper.make_model(
        onnx_graph.OnnxGraphBuilder(decoded).graph(),
        producer_name="numflow",
        ir_version=onnx_graph.IR_VERSION,
        opset_imports=[helper.make_opsetid("", onnx_graph.OPSET)],
    )
    if decoded.preprocessing is not None:
        helper.set_model_props(result, {"preprocessing": json.dumps(decoded.preprocessing)})
    with _files.explaining(f"write {target}"):
        if target.is_file() and _is_safetensors(target):
            what = "the saved model" if is_model(target) else "the checkpoint or weights file"
            raise FailedPreconditionError(f"Will not replace {what} {target} with ONNX.")
        target.resolve().parent.mkdir(parents=True, exist_ok=True)
        _files.write(target, result.SerializeToString())
