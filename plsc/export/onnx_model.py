"""From a Paddle inference model to ONNX, in the shape that the `insightface` package expects."""

import re
import subprocess
import sys
from pathlib import Path

import onnx

from plsc.convert.record import KEY, Record
from plsc.errors import UserError
from plsc.preprocessing import MIDDLE_GREY

OPSET = 13
OUTPUT_NAME = "embedding"

# With any other `optimize_tool`, paddle2onnx may run pip by itself.
_CONVERT = f"import sys, paddle2onnx; paddle2onnx.export(*sys.argv[1:], {OPSET}, optimize_tool=None)"
# Paddle 3.3 keeps some attributes as doubles, such as a leaky ReLU's slope. paddle2onnx misreads those.
_DOUBLE = re.compile(r'a_f64(?=","D":[^}]*},"N":"(?!value"))')


def convert(model_file: Path, params_file: Path, onnx_file: Path, record: Record) -> None:
    model_file.write_text(_DOUBLE.sub("a_f32", model_file.read_text(encoding="utf-8")), encoding="utf-8")
    # The converter runs in a process of its own, because it aborts on an operator that it does not know.
    command = [sys.executable, "-c", _CONVERT, *map(str, (model_file, params_file, onnx_file))]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=onnx_file.parent)
    if done.returncode or not onnx_file.exists() or not onnx_file.stat().st_size:
        lines = (done.stdout + done.stderr).strip().splitlines()
        errors = [line.split("]")[-1].strip() for line in lines if line.startswith("[ERROR]")] or lines[-1:]
        raise UserError(
            f"paddle2onnx cannot convert backbone {record.architecture.backbone} "
            f"({' '.join(errors)[:300]}); --export_type paddle needs no conversion"
        )
    model = onnx.load(onnx_file)
    _constants_to_initializers(model)
    _name_output(model.graph)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    # `insightface` feeds raw pixels if it sees nodes named Sub... and Mul... among the first.
    for index, node in enumerate(model.graph.node):
        node.name = f"node{index}_{node.op_type}"
    standard = {"input_mean": str(MIDDLE_GREY), "input_std": str(MIDDLE_GREY), "channel_order": "RGB"}
    levels = {} if record.fed.array else standard
    onnx.helper.set_model_props(model, {KEY: record.text(), **levels})
    onnx.save(model, onnx_file)


def _constants_to_initializers(model: onnx.ModelProto) -> None:
    """Put the weights where quantisers and viewers look, and drop those that runtimes warn are unused."""
    graph = model.graph
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # A branch or loop of a user's Layer may read any constant.
    used = {name for node in graph.node for name in node.input}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            if node.output[0] in used:
                graph.initializer.append(node.attribute[0].t)
                graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def _name_output(graph: onnx.GraphProto) -> None:
    (output,) = graph.output
    graph.node.append(onnx.helper.make_node("Identity", [output.name], [OUTPUT_NAME]))
    output.name = OUTPUT_NAME
