"""The kernels as Paddle's custom operators: registering a family, and calling an operator from a program."""

import functools
import re
import sysconfig
from pathlib import Path
from typing import Any

import paddle
from paddle import _C_ops
from paddle.base.framework import OpProtoHolder
from paddle.utils.cpp_extension import extension_utils

from passes import ir
from passes.ir import Operation, Value
from plsc.kernels.build import KERNELS, KernelsUnavailable, Toolchain

PADDLE = Path(paddle.__file__).parent
_HEADERS = (PADDLE / "include", PADDLE / "include/third_party", sysconfig.get_path("include"))
_PADDLES_ATTRIBUTES = ("op_", "with_quant_attr")  # which it adds to every operator
# In the order of an operator's `type`.
FLOAT_TYPES = (paddle.float32, paddle.float16, paddle.bfloat16)
_NAME = re.compile(r"plsc_(\w+)_[cg]pu_?")


def with_paddle(toolchain: Toolchain, *bundled: str) -> Toolchain:
    """It links to Paddle, and to those of the named libraries that Paddle's wheel bundles."""
    libraries = [PADDLE / "base/libpaddle.so"]
    libraries += [path for name in bundled for path in (PADDLE / "libs").glob(f"lib{name}.so*")]
    flags = [flag for path in libraries for flag in (f"-L{path.parent}", f"-l:{path.name}")]
    return toolchain.extended(
        compile=["-w", *(f"-I{folder}" for folder in _HEADERS)],
        link=["-Xlinker", "--no-as-needed", *flags],
        identity=f"{paddle.__version__} {paddle.version.commit}",
        headers=[KERNELS / "common/paddle"],
    )


def register(library: Path) -> list[str]:
    """Returns the names of its operators."""
    try:
        return extension_utils.load_op_meta_info_and_register_op(str(library))
    except (OSError, RuntimeError, ValueError) as error:
        raise KernelsUnavailable(f"what the compiler made does not load; delete {library}") from error


def call(device: str, name: str, arguments: dict[str, Any]) -> list[Value]:
    """Append an operator for "cpu" or "gpu" to the program. An optional input may be left out."""
    full_name = f"plsc_{name}_{device}"
    names = _argument_names(full_name)
    if unknown := arguments.keys() - set(names):
        raise TypeError(f"{full_name} takes {names}, not {unknown}")
    return list(_C_ops._run_custom_op(full_name, *map(arguments.get, names)))


def call_beside(op: Operation, name: str, **arguments: Any) -> list[Value]:
    """The same, for the device of the operator `op`."""
    return call(ir.kind(op).rstrip("_").rpartition("_")[2], name, arguments)


def kinds_of(name: str) -> list[str]:
    """What `ir.kind` may say of an operator. Paddle adds an underscore to one that works in place."""
    return [f"plsc_{name}_{device}{suffix}" for device in ("cpu", "gpu") for suffix in ("", "_")]


def set_input(op: Operation, name: str, value: Value) -> None:
    """Give an operator an optional input that was left out."""
    op.operand(_argument_names(ir.kind(op).rstrip("_")).index(name)).set_source(value)


def name_of(op: Operation) -> str | None:
    """The name that `call` knows the op by, or None if it is one of Paddle's."""
    match = _NAME.fullmatch(ir.kind(op))
    return match[1] if match else None


def arguments_of(op: Operation) -> dict[str, Any]:
    """Those that `call` got, with None for the inputs that were left out."""
    names = _argument_names(ir.kind(op).rstrip("_"))
    inputs = [value if value.initialized() else None for value in op.operands_source()]
    attributes = op.attrs()
    return dict(zip(names, [*inputs, *(attributes[name] for name in names[len(inputs) :])], strict=True))


@functools.cache
def _argument_names(full_name: str) -> list[str]:
    declared = OpProtoHolder.instance().get_op_proto(full_name)
    names = [each.name.partition("@")[0] for each in declared.inputs]
    return names + [each.name for each in declared.attrs if not each.name.startswith(_PADDLES_ATTRIBUTES)]
