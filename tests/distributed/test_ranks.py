"""Real processes with uneven shards (101 classes), against one float64 process."""

from pathlib import Path

import pytest

from tests.launching import launch

CHECKS = {
    1: ["shuffle"],
    2: [
        *("graph: arcface", "graph: replicated", "graph: accumulation", "graph: sub-centres and filtering"),
        *("native: clipping", "native: adaface", "native: another loss term", "native: plain softmax"),
        *("native: replicated", "native: sparse_momentum", "native: dynamic batch", "shuffle", "buckets"),
        *("native: clipping the backbone", "native: adamw", "native: adagrad", "input_tables", "top_k"),
        "native: corrected margin, replicated",
        "a_late_rank_is_waited_for",  # It must be last.
    ],
    3: [
        *("native: cosface, every class", "graph: positives above the quota, on one rank"),
        *("shuffle", "partial_fc_sample", "start_values", "own_margins", "too_few_classes", "all_pairs"),
        "own_shards_only",
        "rows_are_gathered_in_pieces",
        "native: bias, correction, weights and an ignored label",
    ],
    4: ["native: arcface", "native: positives above the quota, on one rank", "graph: combined margin, dense"],
}


@pytest.mark.parametrize(
    "ranks", [n if n == 1 else pytest.param(n, marks=pytest.mark.system) for n in CHECKS]
)
def test_on_ranks(ranks, tmp_path):
    output = launch(ranks, Path(__file__).with_name("on_ranks.py"), *CHECKS[ranks], log_dir=tmp_path)
    assert [name for name in CHECKS[ranks] if f"passed {name}\n" not in output] == []
