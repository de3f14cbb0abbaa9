import http.client
import json
import re
import socket
import subprocess
import sys
from contextlib import closing

import cv2
import numpy as np
import pytest

from tests.docs.pages import follow
from tests.launching import ROOT, environment, launch
from tests.people import picture, pixel_model
from tests.training.runs import wait_until

pytestmark = pytest.mark.docs


def losses(printed):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", printed)]


def test_own_backbone(tmp_path):
    printed = launch(1, ROOT / "examples/own_backbone.py", log_dir=tmp_path)
    first, *_, last = losses(printed)
    assert last < first / 4 and "holds 1000 centres" in printed


def test_momentum_encoder_on_two_ranks(tmp_path):
    first, *_, last = losses(launch(2, ROOT / "examples/momentum_encoder.py", log_dir=tmp_path))
    assert last < first / 4


def test_the_program_on_the_page_about_the_head(fresh_program):
    names = follow("docs/guides/training-loop.md")
    assert names["best_five"].shape == (64, 5)
    assert names["value"] > 0 and not names["skipped"] and names["centers"].shape == (100_000, 128)


def test_the_service_enrols_searches_and_removes(tmp_path):
    script = ROOT / "examples/service.py"
    file = tmp_path / "gallery.npz"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def ask(method, name="", person=None, shot=0):
        body = b"no image" if person is None else cv2.imencode(".png", picture(person, shot))[1].tobytes()
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(method, f"/{name}", body)
            reply = connection.getresponse()
            return reply.status, json.load(reply)

    def is_up():
        assert service.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [sys.executable, script, pixel_model(tmp_path), file, str(port)]
    with subprocess.Popen(command, env=environment()) as service:
        try:
            wait_until(is_up)
            assert ask("POST", "", 1) == (400, {"error": "nobody is enrolled"})
            ask("PUT", "ann", 1)
            assert ask("POST") == (400, {"error": "not an image"})
            assert ask("PUT", "bob", 2) == (200, ["ann", "bob"])
            assert [match["identity"] for match in ask("POST", "", 2, shot=1)[1]] == ["bob", "ann"]
            assert ask("DELETE", "bob") == (200, ["ann"])
            assert ask("DELETE", "bob")[0] == ask("PUT", "eve")[0] == 400
        finally:
            service.kill()
    assert np.load(file)["identities"].tolist() == ["ann"]
