"""The head's operators against float64, over several steps of training."""

from dataclasses import replace

import numpy as np
import pytest

from plsc.kernels.head import reference
from tests.kernels.cases import assert_repeats, each_case, each_target, normal
from tests.kernels.standalone.head import Head, Settings
from tests.kernels.standalone.library import OperatorError
from tests.kernels.standalone.memory import rounded

# float32 against float64; a few roundings to float16's 11 bits; the same to bfloat16's 8.
FULL = 2e-4
HALF = 5e-3
ROUGH = 3e-2
STEPS = 5

BASE = Settings(classes=203, dim=24, ratio=0.3, batch=13, lr=0.01, l2=0.05, sweep_period=3, chunk_logits=312)
GENTLE = replace(BASE, margins=(1, 0, 0.35), scale=8, lr=1e-3)
PLAIN = replace(BASE, margins=(1, 0, 0), scale=1, normalize=False, lr=0.5)
# With a much smaller epsilon, these two would give a whole step to a gradient that is only rounding error.
ADAMW = replace(GENTLE, optimizer="adamw", l2=0, decoupled_decay=20.0, epsilon=1e-3)
ADAGRAD = replace(GENTLE, optimizer="adagrad", l2=0, epsilon=1e-3, lazy=False)
CASES = {
    "ArcFace, three chunks": (BASE, FULL),
    "odd length, Nesterov, decoupled decay": (
        replace(BASE, dim=37, nesterov=True, decoupled_decay=2.0),
        FULL,
    ),
    "sub-centres and filtering": (replace(BASE, sub_centers=3, threshold=0.25), FULL),
    "one chunk kept, the others recomputed": (replace(BASE, cache_bytes=1300), FULL),
    "more chunks than one launch takes": (
        replace(BASE, ratio=0.8, batch=5, chunk_logits=8, cache_bytes=2000),
        FULL,
    ),
    "every class in one wide chunk": (
        replace(GENTLE, classes=1100, dim=8, ratio=1, batch=3, chunk_logits=0),
        FULL,
    ),
    "positives above the quota": (replace(BASE, classes=50, ratio=0.1, dim=137, batch=41), FULL),
    "sampled update, no momentum": (replace(BASE, lazy=False, mu=0), FULL),
    "dense update": (replace(BASE, lazy=False, every_row=True), FULL),
    "plain softmax": (PLAIN, FULL),
    "sampling correction": (replace(PLAIN, corrected=True), FULL),
    "sampling correction, sub-centres": (replace(GENTLE, corrected=True, sub_centers=2, cache_bytes=0), FULL),
    "lazy AdamW": (ADAMW, FULL),
    "lazy AdamW, odd length, the step alone": (replace(ADAMW, dim=37, applies=True), FULL),
    "Adagrad": (ADAGRAD, FULL),
    "lazy Adagrad with decay": (replace(ADAGRAD, lazy=True, decoupled_decay=20.0), FULL),
    "bfloat16 products": (replace(PLAIN, half_products=True), ROUGH),
    "bfloat16 centres": (replace(GENTLE, table_dtype="bfloat16"), ROUGH),
}
GPU_CASES = {
    "float16 products": (replace(GENTLE, half_products=True), HALF),
    "a sample drawn aside": (replace(BASE, aside=True), FULL),
}
LARGE = replace(GENTLE, classes=200_000, dim=512, ratio=0.4, batch=1024, chunk_logits=0, lr=0.1)
LARGE_CASES = {"80,000 sampled of 200,000, 512 long": (replace(LARGE, half_products=True), HALF)}

# The edges of the CPU's tiles and vectors, each with a number of threads.
COSFACE = replace(BASE, margins=(1, 0, 0.3), scale=16, ratio=1, cache_bytes=1 << 20)
ODD_SIZES = {
    "one class": (replace(COSFACE, batch=1, dim=2, classes=1, cache_bytes=0), 2),
    "all kept": (replace(COSFACE, batch=67, dim=33, classes=500, ratio=0.622), 3),
    "long rows, some kept": (replace(COSFACE, batch=130, dim=530, classes=300, cache_bytes=100_000), 2),
    "none kept": (replace(COSFACE, batch=5, dim=17, classes=90, ratio=0.45, sub_centers=7, cache_bytes=0), 1),
    "101 sub-centres": (replace(COSFACE, batch=3, dim=8, classes=4, ratio=0.5, sub_centers=101), 2),
}


def error(actual, expected, origin=0.0):
    return abs(actual.reshape(np.shape(expected)) - expected).max() / max(abs(expected - origin).max(), 1e-30)


def reference_head(s):
    return reference.Head(*s.margins, s.scale, s.normalize, s.threshold)


def reference_rule(s):
    if s.optimizer == "adamw":
        return reference.AdamW(s.decoupled_decay, s.epsilon)
    if s.optimizer == "adagrad":
        return reference.Adagrad(s.epsilon, decoupled_decay=s.decoupled_decay)
    return reference.Momentum(s.mu, s.l2, s.nesterov, s.decoupled_decay)


def batch_of(s, random):
    features = normal(random, (s.batch, s.dim))
    labels = random.integers(s.classes, size=s.batch)
    labels[-1] = labels[0]
    return features, labels


def step_of(library, head, features, labels, updates=True):
    """The sample and the results, on the host."""
    memory = library.memory
    rows = head.sample(memory.put(labels, "int64"), reference.sampling_stream(0, 0))
    results = head.step(memory.put(features), rows, updates)
    on_host = {name: memory.get(tensor) for name, tensor in results.items()}
    return on_host | {name: memory.get(tensor).astype(int) for name, tensor in rows.items()}


@each_case("head", CASES, gpu=GPU_CASES, large=LARGE_CASES)
def test_training_follows_float64(library, case, within):
    s, allowed = case
    head = Head(library, s)
    start = head.centers()
    centers = start.copy()
    rule = reference_rule(s)
    random = np.random.default_rng(0)
    for step in range(STEPS):
        features, labels = batch_of(s, random)
        sample = reference.sample(labels, s.classes, s.ratio, 0, step, 1)
        added = reference.corrections(labels, sample, s.classes, 1) if s.corrected else 0.0
        loss, by_features, by_centers = reference_head(s)(features, labels, centers, sample, added)
        if s.table_dtype == "float32" and step == 0:
            ours = step_of(library, head, features, labels, updates=False)
            within("by_rows", error(ours["by_rows"], by_centers[ours["index"]]), allowed)
        ours = step_of(library, head, features, labels)
        assert sorted(ours["index"]) == sorted(sample)
        assert ours["index"][ours["target"]].tolist() == labels.tolist()
        within("the loss", error(ours["losses"].mean(), loss), allowed)
        within("by_features", error(ours["by_features"], by_features), allowed)
        rule.step(centers, by_centers, s.lr, np.s_[:] if s.lazy or s.every_row else sample)
    within("the centres", error(head.centers(), centers, start), allowed)


@each_case("head", CASES, gpu=GPU_CASES)
def test_training_gives_the_same_bits_again(library, case, monkeypatch):
    s, _ = case

    def train():
        head = Head(library, s)
        random = np.random.default_rng(0)
        first = step_of(library, head, *batch_of(s, random), updates=False)
        for _ in range(2):
            last = step_of(library, head, *batch_of(s, random))
        return {**first, **last, "centers": head.centers()}

    assert_repeats(train, monkeypatch)


@each_target("head")
def test_rows_beyond_two_to_the_31_numbers_are_reached(library, within):
    s = replace(GENTLE, classes=2**22 + 64, dim=512, lazy=False, mu=0, table_dtype="bfloat16", lr=0.1)
    first = s.classes - 16
    memory = library.memory
    head = Head(library, s, filled_from=first)
    start = head.centers(first)
    features = normal(np.random.default_rng(0), (4, s.dim))
    labels = np.array([0, 5, 9, 15])
    loss, _, by_centers = reference_head(s)(features, labels, start, np.arange(16))
    rows = {"index": memory.put(first + np.arange(16), "int64"), "target": memory.put(labels, "int64")}
    losses = memory.get(head.step(memory.put(features), rows)["losses"])
    within("the loss", error(losses.mean(), loss), ROUGH)
    expected = start - s.lr * (by_centers + s.l2 * start)
    within("the centres", error(head.centers(first), expected, start), ROUGH)


@each_case("head", cpu=ODD_SIZES)
def test_odd_sizes_equal_float64(library, case, within):
    s, library.threads = case
    head = Head(library, replace(s, lr=1, l2=0))
    centers = head.centers()
    features, labels = batch_of(s, np.random.default_rng(0))
    ours = step_of(library, head, features, labels, updates=False)
    loss, by_features, by_centers = reference_head(s)(features, labels, centers, ours["index"])
    within("the loss", error(ours["losses"].mean(), loss), 1e-5)
    within("by_features", error(ours["by_features"], by_features), 2e-5)
    within("by_rows", error(ours["by_rows"], by_centers[ours["index"]]), 2e-5)
    step_of(library, head, features, labels)
    within("the centres", error(head.centers(), centers - by_centers, centers), 2e-5)


@each_case("head", cpu=ODD_SIZES)
@pytest.mark.parametrize("form", [{"table_dtype": "bfloat16"}, {"optimizer": "adamw", "l2": 0}], ids=str)
def test_odd_sizes_give_the_loss_of_float64_after_steps_in_other_forms(library, case, form, within):
    s, library.threads = case
    head = Head(library, replace(s, **form))
    random = np.random.default_rng(0)
    for _ in range(3):
        centers = head.centers()
        features, labels = batch_of(s, random)
        ours = step_of(library, head, features, labels)
        loss, _, _ = reference_head(s)(features, labels, centers, ours["index"])
        allowed = ROUGH if "table_dtype" in form else FULL
        within("the loss", error(ours["losses"].mean(), loss), allowed)


@each_case("head", cpu=ODD_SIZES)
def test_bfloat16_products_round_their_factors_and_nothing_else(library, case, within):
    s, library.threads = case
    head = Head(library, replace(s, half_products=True))
    features, labels = batch_of(s, np.random.default_rng(0))
    ours = step_of(library, head, features, labels, updates=False)

    # The features are normalised in float32, as the head does it, so that both round them alike.
    narrow = features.astype("float32")
    lengths = (narrow * narrow).sum(1)[:, None] ** 0.5
    x = (narrow / lengths).astype(float)
    centers = head.centers()[ours["index"]]
    norms = np.linalg.norm(centers, axis=2, keepdims=True)
    units = centers / norms
    is_target = labels[:, None] == ours["index"]
    exact = np.einsum("bd,ckd->bck", x, units)
    rough = np.einsum("bd,ckd->bck", rounded(x, "bfloat16"), rounded(centers, "bfloat16") / norms)
    logits = 16 * np.where(is_target, exact.max(2) - 0.3, rough.max(2))
    shares = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    np.testing.assert_allclose(ours["losses"], -np.log(shares[is_target]), rtol=1e-5, atol=1e-6)

    slopes = 16 * (shares - is_target)[..., None] / len(x) * (rough == rough.max(2, keepdims=True))
    pulls = np.einsum("bck,bd->ckd", slopes, rounded(x, "bfloat16"))
    by_rows = (pulls - units * (pulls * units).sum(2, keepdims=True)) / norms
    by_x = np.einsum("bck,ckd->bd", slopes, units)
    by_features = (by_x - x * (by_x * x).sum(1, keepdims=True)) / lengths
    within("by_features", error(ours["by_features"], by_features), 2**-7)
    within("by_rows", error(ours["by_rows"], by_rows), 2**-7)


@each_target("head")
def test_features_without_labels_are_refused(library):
    head = Head(library, BASE)
    features, labels = batch_of(BASE, np.random.default_rng(0))
    with pytest.raises(OperatorError, match="there are 13 features for 12 labels"):
        step_of(library, head, features, labels[1:])


@each_target("head", "gpu")
@pytest.mark.parametrize(
    "choices", [{}, {"applies": True}, {"optimizer": "adamw"}, {"lazy": False, "every_row": True}]
)
@pytest.mark.parametrize("skips", [False, True])
def test_a_step_that_is_skipped_moves_no_row(library, choices, skips):
    s = replace(BASE, **choices)
    head = Head(library, s)
    random = np.random.default_rng(0)
    step_of(library, head, *batch_of(s, random))
    before = {
        name: library.memory.get(tensor) for name, tensor in head._table().items() if name != "products"
    }
    head.skip = library.memory.put([skips], "bool")
    step_of(library, head, *batch_of(s, random))
    for name, values in before.items():
        assert np.array_equal(library.memory.get(head._table()[name]), values) == skips, name


@each_target("head", "gpu")
def test_a_window_sums_each_class_once_whatever_earlier_windows_left(library):
    memory = library.memory
    random = np.random.default_rng(0)
    classes = 40
    runs = 4
    count = 17
    width = 37
    window = {
        "all_index": memory.put(np.zeros(runs * count), "int64"),
        "all_rows": memory.empty([runs * count, width], "float32"),
        "place_of": memory.put(np.zeros(classes), "int64"),
    }
    for _ in range(3):
        exact = np.zeros((classes, width))
        sampled = set()
        for run in range(runs):
            index = random.permutation(classes)[:count]
            rows = normal(random, (count, width))
            given = {
                "run": memory.put([run], "int64"),
                "index": memory.put(index, "int64"),
                "rows": memory.put(rows),
            }
            library.call("accumulate", **window, **given)
            exact[index] += rows
            sampled |= set(index)
        index = memory.get(window["all_index"]).astype(int)
        rows = memory.get(window["all_rows"])
        assert sorted(index[index >= 0]) == sorted(sampled) and not rows[index < 0].any()
        np.testing.assert_allclose(rows[index >= 0], exact[index[index >= 0]], atol=1e-6)
