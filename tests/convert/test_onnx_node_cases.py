"""The `onnx` package's own cases for each op that is translated, against the results that it expects."""

import math
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from plsc.backbones.embedder import WeightsEmbedder
from plsc.convert.onnx_files import open_session
from plsc.convert.onnx_input import OnnxInput
from plsc.convert.translation.ops import OPS
from plsc.convert.translation.translating import translate
from plsc.errors import UserError

pytestmark = pytest.mark.conformance

# The forms that the guide says are not translated, and results that are no embedding.
REFUSED = (
    "works in 3 dimensions|has dilations|numbers of the image|empty tensor|resizes more|fills what"
    "|training mode"
)
NEWEST_OPSET = 23
# The package has no case for these that takes and gives float32, and that onnxruntime runs.
WITHOUT_CASES = {"Cast", "CastLike", "Equal", "LpNormalization", "Not", "RMSNormalization", "Upsample"}


def is_of_an_image(case):
    """One of our ops, whose first input can come from an image, and whose first result has numbers."""
    nodes = case.model.graph.node if case.model else ()
    if len(nodes) != 1 or nodes[0].op_type not in OPS:
        return False
    inputs, outputs = case.data_sets[0]
    arrays = [inputs[place_of_the_image(nodes[0])], outputs[0]]
    if not all(isinstance(each, np.ndarray | np.generic) for each in (*inputs, outputs[0])):
        return False
    return (
        arrays[0].dtype == np.float32
        and arrays[1].dtype in (np.float32, bool)
        and all(x.size for x in arrays)
    )


def place_of_the_image(node):
    return int(node.op_type == "Where")


def as_a_model_of_images(case):
    """Returns the model, and the image that holds the case's input."""
    (node,) = case.model.graph.node
    (inputs, _) = case.data_sets[0]
    given = dict(zip((each.name for each in case.model.graph.input), map(np.asarray, inputs), strict=True))
    name = node.input[place_of_the_image(node)]
    values = given.pop(name)
    given |= {"_from": [0], "_to": [values.size], "_flat": [-1], "_shape": values.shape, "_row": [1, -1]}
    given = {key: np.asarray(each, np.int64 if key[0] == "_" else None) for key, each in given.items()}
    nodes = [
        helper.make_node("Reshape", ["_image", "_flat"], ["_numbers"]),
        helper.make_node("Slice", ["_numbers", "_from", "_to"], ["_first"]),
        helper.make_node("Reshape", ["_first", "_shape"], [name]),
        node,
        helper.make_node("Cast", [node.output[0]], ["_floats"], to=onnx.TensorProto.FLOAT),
        helper.make_node("Reshape", ["_floats", "_row"], ["_embedding"]),
    ]
    side = math.isqrt(values.size) + 4
    image = np.resize(values, (1, 3, side, side))
    graph = helper.make_graph(
        nodes,
        case.name,
        [helper.make_tensor_value_info("_image", onnx.TensorProto.FLOAT, image.shape)],
        [onnx.ValueInfoProto(name="_embedding")],
        [numpy_helper.from_array(each, key) for key, each in given.items()],
    )
    opset = min(case.model.opset_import[0].version, NEWEST_OPSET)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), image


def agrees(found, case):
    expected = case.data_sets[0][1][0].astype(np.float32).reshape(1, -1)
    return found.shape == expected.shape and np.allclose(found, expected, case.rtol, 1e-5, equal_nan=True)


def is_run_rightly_by_onnxruntime(model, image, case):
    """The translation is held against onnxruntime, so a case that it lacks cannot be converted."""
    try:
        return agrees(open_session(model.SerializeToString()).run(None, {"_image": image})[0], case)
    except Exception:
        return False


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return list(filter(is_of_an_image, collect_testcases(None)))


@pytest.mark.parametrize("op", sorted(OPS.keys() - WITHOUT_CASES))
def test_an_op_gives_the_specifications_results_or_is_refused(op, cases, tmp_path):
    right = []
    wrong = []
    for case in (each for each in cases if each.model.graph.node[0].op_type == op):
        model, image = as_a_model_of_images(case)
        if not is_run_rightly_by_onnxruntime(model, image, case):
            continue
        try:
            described = OnnxInput.of(
                model, tmp_path / "m.onnx", {"input_mean": [127.5], "input_std": [127.5]}
            )
            architecture, weights = translate(model, described)
        except UserError as error:
            with pytest.raises(UserError, match=REFUSED):
                raise error
            continue
        (right if agrees(WeightsEmbedder(architecture, weights)(image), case) else wrong).append(case.name)
    print(f"\n{op}: {len(right)} cases")
    assert right and not wrong, wrong
