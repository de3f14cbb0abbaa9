"""Train small models on this device, alone or under the launcher, and compare them with float64 NumPy."""

from collections.abc import Sequence

import plsc
from plsc.commands.parser import Parser


def main(arguments: Sequence[str]) -> int:
    parser = Parser("plsc check", __doc__)
    parser.add_argument("--device", default="auto", choices=("auto", "cpu", "gpu"))
    parser.add_argument("--kernels", default="both", choices=("both", "graph", "native"))
    parser.add_argument(
        "--quick", action="store_true", help="only the few cases that between them use every kernel"
    )
    given = parser.parse_args(arguments)
    plsc.init(given.device)
    from plsc.check.running import verdicts
    from plsc.distributed import job
    from plsc.kernels import choice

    def say(line: object) -> None:
        if job.rank() == 0:
            print(line, flush=True)

    passed = []
    for kernels in ("graph", "native") if given.kernels == "both" else (given.kernels,):
        with choice.on_trial():
            for verdict in verdicts(kernels, given.quick):
                say(verdict)
                passed.append(verdict.passed)
    where = f"{job.world_size()} {'GPU' if job.on_gpu() else 'CPU'} rank(s)"
    word = "PASS" if all(passed) else "FAIL"
    say(f"{word}: {sum(passed)} of {len(passed)} cases agree with float64 on {where}")
    return int(not all(passed))
