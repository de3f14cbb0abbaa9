"""Opening and running ONNX models."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from plsc import launcher
from plsc.errors import UserError


def load_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(path, format="protobuf")
        if not model.graph.output:
            raise ValueError("it has no output")
    except Exception as error:  # Those of protobuf and onnx have no narrower base.
        raise UserError(f"{path} is not an ONNX model, or it is damaged ({error!s:.120})") from None
    return model


def open_session(
    model: Path | bytes, before_the_cpu: Sequence[tuple[str, dict[str, Any]]] = (), optimises: bool = True
) -> Any:
    options = onnxruntime.SessionOptions()
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = launcher.default_threads()
    options.log_severity_level = 4  # Errors are raised as well as logged.
    return onnxruntime.InferenceSession(model, options, [*before_the_cpu, ("CPUExecutionProvider", {})])
