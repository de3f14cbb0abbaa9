"""People as patterns of 4x4 colours, and an ONNX model whose embedding is that pattern."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx.parser
from PIL import Image

from plsc.commands import run


def picture(person, shot=0, side=4, noise=15):
    pattern = np.random.default_rng([person]).normal(128, 40, (4, 4, 3))
    pixels = pattern + np.random.default_rng([person, shot, 1]).normal(0, noise, pattern.shape)
    return pixels.clip(0, 255).astype(np.uint8).repeat(side // 4, 0).repeat(side // 4, 1)


def write_people(root, people, shots, pattern="p{person}/{shot}.png", **looks):
    for person in people:
        for shot in shots:
            path = Path(root, pattern.format(person=person, shot=shot))
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture(person, shot, **looks)).save(path)
    return root


def pixel_model(folder, size=(4, 4), first_op="Identity"):
    window = [side // 4 for side in size]
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 13]>
        pixels (float[N, 3, {size[0]}, {size[1]}] image) => (float[N, 48] embedding) {{
            x = {first_op}(image)
            pooled = AveragePool<kernel_shape = {window}, strides = {window}>(x)
            embedding = Flatten(pooled)
        }}""")
    onnx.helper.set_model_props(model, {"input_mean": "127.5", "input_std": "127.5"})
    file = Path(folder, f"{first_op}{size[1]}.onnx")
    onnx.save(model, file)
    return file


def command(line, status=0):
    name, *arguments = line.split()
    assert run(name, arguments) == status


def printed_json(line, capsys):
    capsys.readouterr()
    command(f"{line} --json")
    return json.loads(capsys.readouterr().out)


def table(file):
    with open(file, encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))
