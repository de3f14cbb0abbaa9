"""Try this machine before a long run: its devices, the collectives, both heads and mixed precision."""

import argparse
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from plsc import launcher
from plsc.commands.model_flags import typed
from plsc.commands.parser import Parser
from plsc.errors import UserError


def main(arguments: Sequence[str]) -> int:
    parser = Parser("plsc check", __doc__)
    add = parser.add_argument
    add("--device", default="auto", choices=("auto", "cpu", "gpu"))
    add("--kernels", default="both", choices=("both", "graph", "native"))
    add("--quick", action="store_true", help="only the few cases that between them use every kernel")
    add("--ranks", type=typed(Annotated[int, Field(ge=1)]), help="to start here (default: one for each GPU)")
    add("--side_streams", type=typed(bool), default=True, metavar="BOOL", help="as in training")
    add("--supervised", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args(arguments)
    from plsc import device
    from plsc.check import stages, supervising

    here = device.find(given.device)
    if given.supervised or launcher.ranks() > 1:
        if given.ranks not in (None, launcher.ranks()):
            raise UserError(f"--ranks is {given.ranks}, but the launcher started {launcher.ranks()}")
        ranks, supervises = launcher.ranks(), False
    else:
        ranks = given.ranks or here.count()
        if here.needs_trial and ranks > here.count():
            raise UserError(f"--ranks is {ranks}, but this host has {here.count()} GPU(s)")
        supervises = ranks > 1 or here.needs_trial
    steps = stages.stages(here, ranks, given.kernels, given.quick, given.side_streams)
    return (
        supervising.supervise([*arguments, "--supervised"], ranks, steps) if supervises else stages.run(steps)
    )
