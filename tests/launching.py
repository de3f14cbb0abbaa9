"""Start a script on real ranks, on the loopback interface."""

import os
import subprocess
from pathlib import Path

from plsc import launcher

ROOT = Path(__file__).resolve().parent.parent


def environment(**extra):
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), **extra}


def launch_command(ranks, script, *arguments, log_dir):
    """The command line for `script`: alone for one rank, under Paddle's launcher for more."""
    return [*launcher.command(ranks, log_dir), str(script), *map(str, arguments)]


def launch(ranks, script, *arguments, log_dir, timeout=400, variables=None):
    """Run `script` to its end and return its output; fail with the ranks' logs if it fails."""
    command = launch_command(ranks, script, *arguments, log_dir=log_dir)
    done = subprocess.run(
        command, env=variables or environment(), capture_output=True, text=True, timeout=timeout
    )
    logs = "".join(path.read_text()[-3000:] for path in sorted(Path(log_dir).glob("workerlog.*")))
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:] + logs
    return done.stdout
