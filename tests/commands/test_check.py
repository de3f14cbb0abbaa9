import re

import pytest

from plsc.commands import run
from plsc.kernels.head import reference
from plsc.trials import running


@pytest.mark.system
def test_it_prints_what_a_bug_report_needs_and_starts_its_own_ranks(capsys):
    assert run("check", ["--quick", "--kernels", "native", "--ranks", "2"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^plsc .* Paddle 3\.3.* Python 3", printed, re.MULTILINE)
    assert re.search(r"^rank 1: .* GiB free\ncompiler: .*\d", printed, re.MULTILINE)
    assert "pass  all_reduce" in printed
    assert re.search(r"PASS: \d+ cases on 2 CPU rank\(s\)\n\Z", printed)


def test_it_names_the_step_that_failed_and_the_way_round(monkeypatch, capsys):
    monkeypatch.setattr(running, "QUICK", ("arcface",))
    monkeypatch.setattr(reference, "sampling_stream", lambda *_: 0)
    assert run("check", ["--quick", "--kernels", "native"]) == 1
    failure, way_round = capsys.readouterr().out.splitlines()[-2:]
    assert failure.startswith("FAIL at the step 'native head': kernels: head, arcface: error")
    assert (
        way_round.startswith("Workaround:")
        and "--kernels batch_norm,tokens,attention,convolution" in way_round
    )
