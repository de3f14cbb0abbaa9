"""Score a face model as ONNX, converted, and with each kind of normalisation put inside it.

python benchmarks/face_model.py MODEL.onnx PAIRS LANDMARKS

MODEL takes RGB from -1 to 1. PAIRS is a pair list, such as `test` of `prepare_data.py lfwcrop`.
"""

import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from plsc.commands import run

# Each step is an op and its constants.
NORMALISATIONS = {
    "Sub and Mul": [("Sub", 127.5), ("Mul", 1 / 127.5)],
    "Sub and Div, by channel": [("Sub", np.full((1, 3, 1, 1), 127.5)), ("Div", np.full((1, 3, 1, 1), 127.5))],
    "Div by 255 first": [("Div", 255), ("Sub", 0.5), ("Div", 0.5)],
    "Mul and Add": [("Mul", 1 / 127.5), ("Add", -1)],
    "from 0 to 1": [("Sub", 0.5), ("Div", 0.5)],
    "a batch norm": [("BatchNormalization", *(np.full(3, each) for each in (1, 0, 127.5, 127.5**2)))],
}


def with_normalisation(source: Path, steps: list[tuple], file: Path) -> Path:
    model = onnx.load(source)
    graph = model.graph
    nodes = []
    image = graph.input[0]
    names = ["pixels", *(f"normalised{number}" for number in range(1, len(steps))), image.name]
    for number, (op, *constants) in enumerate(steps):
        tensors = [
            onnx.numpy_helper.from_array(np.float32(each), f"c{number}_{at}")
            for at, each in enumerate(constants)
        ]
        graph.initializer.extend(tensors)
        nodes.append(
            onnx.helper.make_node(op, [names[number], *(each.name for each in tensors)], [names[number + 1]])
        )
    nodes += graph.node
    del graph.node[:]
    graph.node.extend(nodes)
    image.name = names[0]
    onnx.save(model, file)
    return file


def printed(command: str, *flags: object) -> str:
    text = io.StringIO()
    errors = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(errors):
        status = run(command, list(map(str, flags)))
    if status:
        sys.exit(errors.getvalue())
    return text.getvalue()


def main(model: str, pairs: str, landmarks: str) -> None:
    def accuracy(file: Path) -> str:
        flags = [
            "--model",
            file,
            "--val_targets",
            pairs,
            "--landmarks",
            landmarks,
            "--mirror=False",
            "--json",
        ]
        return f"{json.loads(printed('validation', *flags))[pairs]['accuracy']:.2%}"

    print("| Normalisation inside | As ONNX | Converted |\n|---|---|---|")
    for name, steps in {"none": [], **NORMALISATIONS}.items():
        with tempfile.TemporaryDirectory() as folder:
            file = Path(model)
            if steps:
                file = with_normalisation(file, steps, Path(folder, "model.onnx"))
            printed("convert", file, "--output_dir", Path(folder, "run"))
            print(f"| {name} | {accuracy(file)} | {accuracy(Path(folder, 'run'))} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
