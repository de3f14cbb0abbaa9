"""`plsc check`."""

import argparse
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from plsc import launcher
from plsc.commands.parser import add_setting, command_parser, typed
from plsc.errors import UserError


def main(arguments: Sequence[str]) -> int:
    parser = command_parser("check")
    add = parser.add_argument
    add_setting(parser, "device")
    add(
        "--kernels",
        default="both",
        choices=("both", "graph", "native"),
        help="Test Paddle's built-in ops (graph), the native kernels, or both. Default: both.",
    )
    add("--quick", action="store_true", help="Run only a few cases, which together use every kernel.")
    add(
        "--ranks",
        type=typed(Annotated[int, Field(ge=1)]),
        help="The number of processes to start. Default: one for each GPU.",
    )
    add_setting(parser, "side_streams", metavar="BOOL")
    add("--supervised", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    from plsc import device
    from plsc.check import stages, supervising

    here = device.find(given.device)
    if given.supervised or launcher.ranks() > 1:
        if given.ranks not in (None, launcher.ranks()):
            raise UserError(f"--ranks is {given.ranks}, but the launcher started {launcher.ranks()}")
        ranks = launcher.ranks()
        supervises = False
    else:
        ranks = given.ranks or here.count()
        if here.needs_trial and ranks > here.count():
            raise UserError(f"--ranks is {ranks}, but this host has {here.count()} GPU(s)")
        supervises = ranks > 1 or here.needs_trial
    steps = stages.stages(here, ranks, given.kernels, given.quick, given.side_streams)
    if supervises:
        return supervising.supervise([*arguments, "--supervised"], ranks, steps)
    return stages.run(steps)
