"""Start a script on real ranks, on the loopback interface."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**extra):
    return {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), **extra}


def launch_command(ranks, script, *arguments, log_dir):
    """The command line for `script`: alone for one rank, under Paddle's launcher for more."""
    launcher = (
        f"-m paddle.distributed.launch --master 127.0.0.1:{free_port()} --host 127.0.0.1 "
        f"--nnodes 1 --nproc_per_node {ranks} --log_dir"
    )
    prefix = [*launcher.split(), str(log_dir)] if ranks > 1 else []
    return [sys.executable, *prefix, str(script), *map(str, arguments)]


def launch(ranks, script, *arguments, log_dir, timeout=400):
    """Run `script` to its end and return its output; fail with the ranks' logs if it fails."""
    command = launch_command(ranks, script, *arguments, log_dir=log_dir)
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=timeout)
    logs = "".join(path.read_text()[-3000:] for path in sorted(Path(log_dir).glob("workerlog.*")))
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:] + logs
    return done.stdout
