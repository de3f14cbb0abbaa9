import re

from tests.launching import ROOT, launch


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
    names = {}
    exec((ROOT / "docs/head.md").read_text().split("```python")[1].split("```")[0], names)
    assert names["value"] > 0 and not names["skipped"] and names["centers"].shape == (100_000, 128)
