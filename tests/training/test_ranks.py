import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from plsc.checkpoint import open_checkpoint
from tests.launching import launch
from tests.people import write_people
from tests.training.runs import assert_same_weights, flags, history, metrics, train

pytestmark = pytest.mark.system

# A non-finite step moves nothing, so the checkpoint after it shows what was loaded.
POISONED = {"TINY_NET_POISON": "nan"}
# Every class in every step and no batch norm: the number of ranks then makes no difference.
EXACT = {"backbone": "tests.training.tiny_nets:LinearNet", "sample_ratio": 1, "train_unit": "epoch"}


def launch_runs(ranks, folder, *runs):
    script = Path(__file__).with_name("train_in_turn.py")
    return launch(ranks, script, json.dumps(runs), log_dir=folder / f"logs-{ranks}")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Runs on 4, 3, 1 and 2 ranks, most continuing from the one before; and the two ranks' output."""
    folder = tmp_path_factory.mktemp("ranks")
    hops = {"resume": True, "max_num_last_checkpoint": 9, "batch_size": 3}
    exact = {**EXACT, "resume": True, "output": folder / "exact"}

    launch_runs(
        4,
        folder,
        ({}, flags(folder / "hops", **hops, train_num=30), 0),
        ({}, flags(**exact, batch_size=15, train_num=0.5), 0),
    )
    launch_runs(
        3,
        folder,
        (POISONED, flags(folder / "hops", **hops, train_num=31), 0),
        ({}, flags(**exact, batch_size=20, train_num=1.2), 0),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TINY_NET_POISON", "nan")
        train(folder / "hops", **hops, train_num=32)
    shutil.copytree(folder / "exact", folder / "replicated")
    for rank in (0, 1):
        write_people(folder / f"copy {rank}", range(8), range(4))
    write_people(folder / "copy 1", [7], [3], noise=30)  # The fingerprint leaves this image out.
    printed = launch_runs(
        2,
        folder,
        (POISONED, flags(folder / "hops", **hops, train_num=33), 0),
        ({}, flags(**exact, batch_size=30, train_num=2), 0),
        (
            {},
            flags(
                **{**exact, "output": folder / "replicated"}, batch_size=30, train_num=2, model_parallel=False
            ),
            0,
        ),
        ({}, flags(folder / "validated", do_validation_while_train=True), 0),
        ({}, flags(folder / "disk of host {rank}"), 2),
        ({}, flags(folder / "seeds", seed="{rank}"), 2),
        ({}, flags(folder / "copies", data_dir=folder / "copy {rank}", num_classes=8), 2),
    )
    return folder, printed


def test_every_class_keeps_its_centre_and_momentum_from_4_to_3_to_1_to_2_ranks(runs):
    output = runs[0] / "hops"
    first = open_checkpoint(output / "step-00000030")
    stored = first.manifest.shards[0].parts[0].file.read(first.path)
    assert len(set(stored["last_step"])) > 1, "rows that lag by different steps are what is tested"
    for step, sizes in ((31, [18, 18, 17]), (32, [53]), (33, [27, 26])):
        checkpoint = open_checkpoint(output / f"step-{step:08d}")
        assert [shard.stop - shard.start for shard in checkpoint.manifest.shards] == sizes
        assert_same_weights(checkpoint.path, first.path)


def test_a_run_moved_between_ranks_ends_as_one_that_stayed(runs, tmp_path):
    stayed = train(tmp_path, **EXACT, batch_size=60, train_num=2)
    for moved in ("exact", "replicated"):
        assert_same_weights(runs[0] / moved, stayed, 1e-4)
        np.testing.assert_allclose(history(runs[0] / moved), history(stayed), rtol=1e-4)
    assert len(open_checkpoint(runs[0] / "replicated").manifest.shards) == 1


def test_validation_on_two_ranks_scores_the_weights_that_are_saved(runs):
    from plsc.backbones.embedder import WeightsEmbedder
    from plsc.evaluation import Options, open_target

    checkpoint = open_checkpoint(runs[0] / "validated")
    embedder = WeightsEmbedder(checkpoint.architecture, checkpoint.backbone_weights())
    alone = open_target(None, "generated").evaluate(embedder, Options(mirror=True)).summary
    logged = metrics(runs[0] / "validated")[-1]["validation"]["generated"]
    assert logged == {key: value and pytest.approx(value, rel=1e-5) for key, value in alone.items()}


def test_ranks_that_differ_in_storage_or_settings_are_refused(runs):
    assert "it must be on shared storage" in runs[1]
    assert "seed is 0 on rank 0, but 1 on rank 1" in runs[1]
    assert "the checksum of data_dir's images is" in runs[1]
