"""Start a script on real ranks, on the loopback interface."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from benchmarks.faults import kill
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


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running(command, log, **extra):
    """A process in a group of its own, as a shell would start it. Nothing of it outlives the test."""
    with log.open("w") as file:
        process = psutil.Popen(
            command, env=environment(**extra), stdout=file, stderr=file, start_new_session=True
        )
    process.family = []
    try:
        yield process
    finally:
        if process.poll() is None:
            process.family += [process, *process.children(recursive=True)]
        kill(process.family)
        process.wait()
