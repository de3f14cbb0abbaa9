"""A check inside a program, whose failure says what was expected."""

import paddle

from passes import ir
from passes.ir import Value

PREFIX = "plsc check: "


def require(condition: Value, expectation: str, shown: Value) -> None:
    """Make the run raise, and print `shown`, unless `condition` holds. On a GPU this waits for the device."""
    # The error of Paddle's assert op has no message but the name of its variable.
    main, startup = paddle.static.default_main_program(), paddle.static.default_startup_program()
    with ir.appending_to(startup):
        holds = paddle.full([1], True, "bool")
    flag = ir.create_variable(
        main, startup, paddle.utils.unique_name.generate(f"{PREFIX}{expectation} "), holds
    )
    ir.ops.assign_out_(condition.reshape([1]), flag)
    paddle.static.nn.control_flow.Assert(flag, [shown])
