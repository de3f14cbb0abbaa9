import numpy as np
import pytest

from plsc.errors import UserError
from plsc.evaluation import Options, open_target, searching
from tests.evaluation import direct
from tests.evaluation.sets import write_identification


@pytest.mark.parametrize("at_once", [2048, 7])
def test_ranks_against_sorting(tmp_path, monkeypatch, at_once):
    monkeypatch.setattr(searching, "_IMAGES_AT_ONCE", at_once)
    monkeypatch.setattr(searching, "_QUERIES_AT_ONCE", at_once)
    gallery, probes = write_identification(tmp_path / "who")
    model = direct.Projection()
    ranks = []
    for answer, probe in probes:
        query = direct.unit(model.of_pixels(probe))
        best = {
            who: max(direct.unit(model.of_pixels(v)) @ query for v in views) for who, views in gallery.items()
        }
        ranks.append(sorted(best, key=best.get, reverse=True).index(answer) + 1)
    summary = open_target(tmp_path, "who").evaluate(model, Options(False, 5, top_k=(1, 3, 99))).summary
    rates = {f"rank{k}": np.mean(np.array(ranks) <= k) for k in (1, 3, 99)}
    assert summary.items() >= {**rates, "probes": 20, "identities": 20}.items()
    assert 0 < summary["rank1"] < summary["rank3"] < summary["rank99"] == 1


def test_ties_count_against_the_probe(tmp_path):
    write_identification(tmp_path / "who")
    model = direct.Projection()
    model.matrix[:] = 0
    assert open_target(tmp_path, "who").evaluate(model, Options(False)).summary["rank10"] == 0


def test_label_lists_in_place_of_folders(tmp_path):
    write_identification(tmp_path / "who")
    expected = open_target(tmp_path, "who").evaluate(direct.Projection(), Options(False)).summary
    for part in ("gallery", "probe"):
        folder = (tmp_path / "who" / part).rename(tmp_path / "who" / f"{part}_images")
        rows = [
            f"{folder.name}/{f.parent.name}/{f.name}\t{f.parent.name}\n"
            for f in sorted(folder.glob("*/*.png"))
        ]
        (tmp_path / "who" / f"{part}.txt").write_text("".join(rows))
    found = open_target(tmp_path, "who").evaluate(direct.Projection(), Options(False)).summary
    assert found == expected


def test_refusals(tmp_path):
    write_identification(tmp_path / "who")
    for folder in (tmp_path / "who/probe").iterdir():
        folder.rename(folder.with_name(folder.name.title()))
    with pytest.raises(UserError, match=r"Person1/2.png: its class 'Person1' is not in .*gallery"):
        open_target(tmp_path, "who")
    (tmp_path / "who/probe").rename(tmp_path / "who/asked")
    with pytest.raises(UserError, match="has a gallery but no `probe`"):
        open_target(tmp_path, "who")
