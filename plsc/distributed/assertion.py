"""A check inside a program, whose failure says what was expected."""

import paddle

from passes import ir
from passes.ir import Value
from plsc import device


def require(condition: Value, expectation: str, shown: Value) -> None:
    """Make the run raise, and print `shown`, unless `condition` holds. On a GPU this waits for the device."""
    holds = device.current().download(condition.reshape([1]))
    # The error of Paddle's assert op has no message but the name of its variable.
    ir.give_name(holds, paddle.utils.unique_name.generate(f"plsc check: {expectation} "))
    paddle.static.nn.control_flow.Assert(holds, [shown])
