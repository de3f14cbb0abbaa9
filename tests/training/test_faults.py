import errno
import re
import shutil
import signal
import subprocess
import sys
import uuid

import pytest

from benchmarks.faults import kill
from plsc.checkpoint import open_checkpoint
from tests.launching import ROOT, environment, is_alive, launch_command, running
from tests.training.runs import assert_same_weights, flags, history, saved_steps, train, wait_until

pytestmark = pytest.mark.system

TRAIN = ROOT / "tools/train.py"
ENDLESS = {"train_num": 10**7, "num_workers": 1, "resume": True}


def wait_for_steps(output, count, *processes):
    def logged():
        assert all(process.poll() is None for process in processes)
        file = output / "metrics.jsonl"
        return file.exists() and file.read_text().count("\n") >= count

    wait_until(logged)
    for process in processes:
        process.family += process.children(recursive=True)


def exit_status(process, seconds):
    status = process.wait(seconds)
    wait_until(lambda: not any(map(is_alive, process.family)), 10)
    return status


def assert_saved_where_it_stopped(output, log, cause):
    step = int(re.search(rf"stopped by {cause} after step (\d+); saved", log)[1])
    assert open_checkpoint(output).step == step == len(history(output))
    return step


def test_ctrl_c_saves_and_a_live_run_holds_its_output(tmp_path, capsys):
    output = tmp_path / "run"
    log = tmp_path / "log"
    with running(launch_command(1, TRAIN, *flags(output, **ENDLESS), log_dir=None), log) as process:
        wait_for_steps(output, 3, process)
        train(output, 2, resume=True)
        assert f"in use by a running job (process {process.pid} " in capsys.readouterr().err
        for member in (process, *process.family):
            member.send_signal(signal.SIGINT)
        assert exit_status(process, 30) == 130
    assert "Traceback" not in log.read_text()
    assert_saved_where_it_stopped(output, log.read_text(), "SIGINT")


def test_sigterm_to_the_launcher_saves_and_a_stalled_rank_ends_the_job(tmp_path):
    output = tmp_path / "run"
    logs = tmp_path / "logs"
    command = launch_command(2, TRAIN, *flags(output, **ENDLESS), log_dir=logs)
    with running(command, tmp_path / "log") as launcher:
        wait_for_steps(output, 3, launcher)
        launcher.terminate()
        exit_status(launcher, 30)
    steps = {
        assert_saved_where_it_stopped(output, log.read_text(), "SIGTERM") for log in logs.glob("workerlog.*")
    }
    (step,) = steps

    with running([*command, "--stall_timeout", "8"], tmp_path / "log") as launcher:
        wait_for_steps(output, step + 3, launcher)
        launcher.children()[1].suspend()
        assert exit_status(launcher, 30) != 0
    assert re.search(
        r"rank \d has been in step \d+ for over 8 s .* dead or stalled", (tmp_path / "log").read_text()
    )


def test_sigkill_in_a_save_and_in_a_step_loses_nothing():
    command = [sys.executable, ROOT / "benchmarks/faults.py", "--kills", "2"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "identical to the unbroken run's" in done.stdout


@pytest.fixture
def hosts():
    """Two network namespaces joined by one cable, and by nothing to anything else."""
    if not shutil.which("ip"):
        pytest.skip("two hosts need the `ip` command of iproute2")
    names = [f"plsc-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names, 1):
        commands.append(f"-n {name} address add 10.77.0.{number}/24 dev cable")
        commands += [f"-n {name} link set {device} up" for device in ("lo", "cable")]
    try:
        for command in commands:
            done = subprocess.run(["ip", *command.split()], capture_output=True, text=True)
            if done.returncode:
                pytest.skip(f"network namespaces cannot be made here: {done.stderr.strip()}")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_two_hosts_lose_each_other_and_restart(hosts, tmp_path):
    output = tmp_path / "shared"
    same_on_any_ranks = {"backbone": "tests.training.tiny_nets:LinearNet", "sample_ratio": 1, "lr": 0.2}

    def start(rank, **settings):
        launcher = (
            f"-m paddle.distributed.launch --master 10.77.0.1:6170 --host 10.77.0.{rank + 1} "
            f"--nnodes 2 --rank {rank} --nproc_per_node 1 --log_dir"
        )
        arguments = flags(output, **same_on_any_ranks, **{**ENDLESS, **settings}, save_interval_step=10)
        command = [
            "ip",
            "netns",
            "exec",
            hosts[rank],
            sys.executable,
            *launcher.split(),
            tmp_path / f"logs{rank}",
        ]
        return running([*command, TRAIN, *arguments], tmp_path / f"log{rank}", GLOO_SOCKET_IFNAME="cable")

    def cable(state):
        subprocess.run(["ip", "-n", hosts[1], "link", "set", "cable", state], check=True)

    with start(0, stall_timeout=10) as first, start(1, stall_timeout=10) as second:
        wait_for_steps(output, 15, first, second)
        # The host vanishes without a word, as in a power cut.
        cable("down")
        kill([second, *second.family])
        assert exit_status(first, 30) != 0
    assert "a rank is dead or stalled" in (tmp_path / "log0").read_text()

    cable("up")
    last_step = saved_steps(output)[-1] + 10
    with start(0, train_num=last_step) as first, start(1, train_num=last_step) as second:
        assert (first.wait(120), second.wait(120)) == (0, 0)
    alone = train(tmp_path / "alone", **same_on_any_ranks, batch_size=24, train_num=last_step)
    assert [step for step, *_ in history(output)] == list(range(1, last_step + 1))
    assert_same_weights(output, alone, 1e-4)


def answer_to(host, address, port):
    """The error number of a connection from that namespace, which is 0 if the connection is accepted."""
    script = (
        f"import socket; socket.setdefaulttimeout(5); print(socket.socket().connect_ex({(address, port)}))"
    )
    return int(subprocess.check_output(["ip", "netns", "exec", host, sys.executable, "-c", script]))


def listening_ports(host):
    sockets = subprocess.check_output(["ip", "netns", "exec", host, "ss", "-Hltn"], text=True).splitlines()
    return {int(line.split()[3].rpartition(":")[2]) for line in sockets}


def test_a_job_on_the_loopback_interface_accepts_no_other_host(hosts, tmp_path):
    here, other = hosts
    python = ["ip", "netns", "exec", here, sys.executable]

    # The positive control: the other host does reach a socket that listens on this end of the cable.
    listen = "import signal, socket; server = socket.create_server(('10.77.0.1', 6000)); signal.pause()"
    with running([*python, "-c", listen], tmp_path / "control"):
        wait_until(lambda: listening_ports(here) == {6000}, 30)
        assert answer_to(other, "10.77.0.1", 6000) == 0

    launcher = (
        "-m paddle.distributed.launch --master 127.0.0.1:6170 --host 127.0.0.1 --nproc_per_node 2 --log_dir"
    )
    arguments = flags(tmp_path / "run", **{**ENDLESS, "num_workers": 0})
    with running([*python, *launcher.split(), tmp_path / "logs", TRAIN, *arguments], tmp_path / "log") as job:
        wait_for_steps(tmp_path / "run", 2, job)
        ports = listening_ports(here)
        assert ports
        for port in ports:
            assert answer_to(other, "10.77.0.1", port) == errno.ECONNREFUSED, f"port {port}"
        assert listening_ports(here) == ports, "a job that has ended refuses everybody"
