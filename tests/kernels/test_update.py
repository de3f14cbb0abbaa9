"""The step on many parameters against float64, and the copies of many tensors."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

from plsc.kernels.head.reference import AdamW, Momentum
from plsc.kernels.update import reference
from tests.kernels.cases import assert_repeats, each_case, each_target, normal
from tests.kernels.standalone.memory import rounded

LR = 0.1
STEPS = 3
ALLOWED = 2e-5  # of the distance that the weights move
PARAMETERS_A_LAUNCH = 60

FEW = [(1,), (7, 3), (4096,), (4097,), (3, 50, 61)]
MANY = [(1 + 37 * number % 101,) for number in range(130)]


@dataclass(frozen=True)
class Case:
    optimizer: str
    shapes: list
    in_bucket: bool


OPTIMIZERS = ("momentum", "Nesterov", "AdamW")
LAYOUTS = {"one launch": (FEW, False), "three launches, in a bucket": (MANY + FEW, True)}
CASES = {f"{each}, {name}": Case(each, *layout) for each in OPTIMIZERS for name, layout in LAYOUTS.items()}
LARGE_CASES = {f"{each}, large": Case(each, [(512, 25088), *MANY], True) for each in OPTIMIZERS}


def operator_for(case, memory):
    """Its name, its state and settings, and a rule in float64 for each parameter."""

    def zeros():
        return [memory.put(np.zeros(shape)) for shape in case.shapes]

    if case.optimizer != "AdamW":
        settings = {"mu": 0.9, "l2": 0.05, "nesterov": case.optimizer == "Nesterov"}
        return "many_momentum", {"velocity": zeros(), **settings}, [Momentum(**settings) for _ in case.shapes]
    settings = {"decay": 0.1, "epsilon": 1e-8}
    state = {
        "moment1": zeros(),
        "moment2": zeros(),
        "beta1_pow": [memory.put([0.9]) for _ in case.shapes],
        "beta2_pow": [memory.put([0.999]) for _ in case.shapes],
    }
    arguments = {**state, **settings, "beta1": 0.9, "beta2": 0.999}
    return "many_adamw", arguments, [AdamW(**settings) for _ in case.shapes]


def train(library, case):
    """All weights as one vector: at the start, by the kernels, and in float64."""
    memory = library.memory
    random = np.random.default_rng(0)
    start = [normal(random, shape) for shape in case.shapes]
    exact = [weights.copy() for weights in start]
    param = [memory.put(weights) for weights in start]
    name, arguments, rules = operator_for(case, memory)
    for _ in range(STEPS):
        if case.in_bucket:
            *offsets, size = np.cumsum([3, *(weights.size for weights in start)]).tolist()
            gradients = [normal(random, size)] * len(start)
            grad = [memory.put(gradients[0])]
            buckets = [0] * len(start)
        else:
            offsets = [0] * len(start)
            gradients = [normal(random, shape) for shape in case.shapes]
            grad = [memory.put(gradient) for gradient in gradients]
            buckets = list(range(len(start)))
        library.call(
            name, param=param, grad=grad, lr=memory.put([LR]), buckets=buckets, offsets=offsets, **arguments
        )
        reference.step_many(rules, exact, gradients, offsets, LR)
    results = {"start": start, "ours": [memory.get(weights) for weights in param], "exact": exact}
    return {key: np.concatenate([weights.ravel() for weights in each]) for key, each in results.items()}


@each_case("update", CASES, large=LARGE_CASES)
def test_steps_follow_float64_in_few_launches(library, case, within):
    before = library.launches()
    weights = train(library, case)
    distance = abs(weights["exact"] - weights["start"]).max()
    within("the weights", abs(weights["ours"] - weights["exact"]).max() / distance, ALLOWED)
    kernels = 2 if case.optimizer == "AdamW" else 1
    assert library.launches() - before == STEPS * kernels * math.ceil(len(case.shapes) / PARAMETERS_A_LAUNCH)


@each_case("update", CASES)
def test_steps_give_the_same_bits_again(library, case, monkeypatch):
    assert_repeats(lambda: train(library, case), monkeypatch)


@each_target("update")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("skips", [False, True])
def test_a_step_that_is_skipped_moves_nothing(library, optimizer, skips):
    memory = library.memory
    name, arguments, _ = operator_for(Case(optimizer, FEW, False), memory)
    param, grad = ([memory.put(np.ones(shape)) for shape in FEW] for _ in range(2))
    state = [tensor for each in (param, *arguments.values()) if isinstance(each, list) for tensor in each]
    before = list(map(memory.get, state))
    flags = {"lr": memory.put([LR]), "skip": memory.put([skips], "bool"), "offsets": [0] * len(FEW)}
    library.call(name, param=param, grad=grad, buckets=list(range(len(FEW))), **flags, **arguments)
    assert {np.array_equal(memory.get(now), old) for now, old in zip(state, before, strict=True)} == {skips}


def parts_in(dtype, shapes):
    random = np.random.default_rng(0)
    return [rounded(random.normal(0, 1000, shape), dtype) for shape in shapes]


@each_target("update")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_many_tensors_are_cast_in_one_launch(library, dtype):
    memory = library.memory
    parts = parts_in("float32", MANY + FEW)
    parts[0][0] = np.nan
    parts[1][:2] = (np.inf, 1e30)
    casts = [memory.empty(part.shape, dtype) for part in parts]
    before = library.launches()
    library.call("many_casts", parts=list(map(memory.put, parts)), casts=casts)
    assert library.launches() - before == 1
    for cast, part in zip(casts, parts, strict=True):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(memory.get(cast), rounded(part, dtype))


@each_target("update")
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("shapes", [FEW, FEW + MANY + MANY])
def test_packing_keeps_every_number_in_order(library, dtype, shapes):
    memory = library.memory
    parts = parts_in(dtype, shapes)
    packed = library.call("pack", parts=[memory.put(part, dtype) for part in parts])["packed"]
    np.testing.assert_array_equal(memory.get(packed), np.concatenate([part.ravel() for part in parts]))


@each_target("update")
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize(("flag", "wanted"), [(False, False), (False, True), (True, False), (True, True)])
def test_unpacking_obeys_its_flag(library, dtype, flag, wanted):
    memory = library.memory
    numbers = np.arange(sum(map(math.prod, FEW))) - 7
    parts = [memory.put(np.zeros(shape), dtype) for shape in FEW]
    given = {"packed": memory.put(numbers, dtype), "flag": memory.put([flag], "bool"), "wanted": wanted}
    library.call("unpack_if", parts=parts, **given)
    found = np.concatenate([memory.get(part).ravel() for part in parts])
    np.testing.assert_array_equal(found, numbers if flag == wanted else 0)
