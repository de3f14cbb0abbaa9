"""Small ONNX models, written in ONNX's own text form."""

import numpy as np
import onnx
import onnx.parser

SIDE = 7


def write(file, body, weights=None, batch="N", opset=17, image=f"3,{SIDE},{SIDE}", **saving):
    """`body` leads from `x` to `y`. In `weights`, a tuple is the shape of a random tensor."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": {opset}]> net (float[{batch},{image}] x) => (out) '
        f"{{ {body}\n out = Flatten(y) }}"
    )
    random = np.random.default_rng(0)
    for name, given in (weights or {}).items():
        values = random.uniform(-1, 1, given) if isinstance(given, tuple) else np.array(given)
        values = values.astype("f") if values.dtype.kind == "f" else values
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, file, **saving)
    return file


CLASS_TOKEN = """
    p = Conv<strides=[3,3]>(x, w) q = Reshape(p, flat) r = Transpose<perm=[0,2,1]>(q)
    t = Concat<axis=1>(token, r) u = Add(t, places) n = LayerNormalization(u, scale)
    l = Transpose<perm=[1,0,2]>(n) h = Reshape(l, heads) k = Transpose<perm=[1,2,0]>(h)
    v = Transpose<perm=[1,0,2]>(h) a = MatMul(v, k) s = Softmax(a) o = MatMul(s, v)
    i = Transpose<perm=[1,0,2]>(o) j = Reshape(i, back) y = Gather(j, first)
"""


def attention_weights(batch):
    """As PyTorch exports it: the batch size is in constants, and merged with the heads on the second axis."""
    token = np.tile(np.linspace(-1, 1, 4), (batch, 1, 1)).tolist()
    shapes = {"flat": [batch, 4, 4], "heads": [5, 2 * batch, 2], "back": [5, batch, 4], "first": 0}
    return {"w": (4, 3, 3, 3), "token": token, "places": (1, 5, 4), "scale": (4,), **shapes}
