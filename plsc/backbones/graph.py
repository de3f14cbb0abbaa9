"""A backbone's program in evaluation mode, which a checkpoint can hold in place of a user's Python."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import paddle

from passes import ir
from passes.ir import Program, Value
from plsc.backbones.network import Network
from plsc.backbones.registry import Architecture
from plsc.errors import UserError
from plsc.process import using_paddle

# The name of the input, for a network of images and for one of arrays.
_IMAGE = "image"
_ARRAY = "input"

_PADDLES_OWN = ("builtin.", "pd_op.", "cf.")
# Ops that reach beyond their tensors: to files, the network, or code that is not in the program.
_REACHES_OUT = re.compile(
    r"(^|_)(save|load|file|py|pylayer|python|print|program|engine|send|recv|comm|nccl|bkcl|xccl|pull|push)(_|$)"
)


@dataclass(frozen=True)
class Graph:
    program: Program
    image: Value
    embedding: Value
    tensors: dict[str, Value]  # by their keys in a checkpoint
    constants: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def build(
        cls,
        architecture: Architecture,
        set_mode: Callable[[Network], None] = Network.eval,
        layout: str = "NCHW",
    ) -> "Graph":
        with _evaluating(architecture, set_mode, layout) as (program, network, image):
            embedding = paddle.assign(network(image))  # so that it is the last op's result
            return cls(program, image, embedding, network.tensors(), network.constants())

    @using_paddle()
    def dump(self) -> bytes:
        """JSON: Paddle's own form of the program, and the variable for each key."""
        _refuse_all_but_arithmetic(self.program)
        with tempfile.TemporaryDirectory() as folder:
            file = f"{folder}/program.json"
            ir.write_program(self.program, file)
            program = json.loads(Path(file).read_bytes())
        program["tensors"] = {key: each.name for key, each in self.tensors.items()}
        return json.dumps(program).encode()

    @classmethod
    @using_paddle()
    def load(cls, content: bytes) -> "Graph":
        try:
            with tempfile.TemporaryDirectory() as folder:
                file = f"{folder}/program.json"
                Path(file).write_bytes(content)
                program = ir.read_program(file)
            ops = program.global_block().ops
            variables = ir.variables(program)
            (image,) = (
                op.result(0)
                for op in ops
                if op.name() == "pd_op.data" and op.attrs()["name"] in (_IMAGE, _ARRAY)
            )
            tensors = {key: variables[name] for key, name in json.loads(content)["tensors"].items()}
        except Exception as error:  # Paddle's C++ errors arrive as half a dozen built-in types.
            raise UserError(
                f"Paddle {paddle.__version__} cannot read the checkpoint's network: {error!s:.300}"
            ) from error
        _refuse_all_but_arithmetic(program)
        return cls(program, image, ops[-1].result(0), tensors)


def output_size(architecture: Architecture) -> int | None:
    """The length of the embeddings that the Layer really gives, if it gives any."""
    with _evaluating(architecture) as (_, network, image):
        shape = list(getattr(network.forward(image), "shape", ()))
    return shape[1] if len(shape) == 2 and shape[1] > 0 else None


def op_kinds(architecture: Architecture) -> set[str]:
    with _evaluating(architecture, lambda _: None) as (program, network, image):
        network.forward(image)
    return set(map(ir.kind, ir.walk(program.global_block())))


@contextmanager
def _evaluating(
    architecture: Architecture, set_mode: Callable[[Network], None] = Network.eval, layout: str = "NCHW"
) -> Iterator[tuple[Program, Network, Value]]:
    with (
        using_paddle(),
        ir.short_call_stacks(),
        paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()),
        ir.fresh_names(),
        paddle.static.scope_guard(paddle.static.Scope()),
    ):
        program = paddle.static.default_main_program()
        network = Network(architecture, data_format=layout)
        set_mode(network)
        name = _ARRAY if architecture.input_array else _IMAGE
        yield program, network, paddle.static.data(name, *architecture.preprocessing.batch_type)


def _refuse_all_but_arithmetic(program: Program) -> None:
    for op in ir.walk(program.global_block()):
        if not op.name().startswith(_PADDLES_OWN) or _REACHES_OUT.search(ir.kind(op)):
            raise UserError(f"the network has the op {op.name()}, which is not a pure computation")
