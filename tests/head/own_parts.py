"""Margins and a sampler as a user writes them, and a step beside finite differences, on any ranks."""

import numpy as np
import paddle

import plsc
from passes import ir
from plsc import scope
from plsc.distributed import collectives, job

CLASSES = 14
DIM = 5
BATCH = 6
SCALE = 8.0
LABELS = np.array([0, 3, 3, 7, 12, 13])


def by_norm(cosine, norm):
    """Reads the norm, and ties the images of the global batch together."""
    return cosine - 0.3 * norm / norm.mean() - 0.001 * norm * cosine


def neighbours(labels, classes, quota, key):
    return paddle.concat([labels + 1, labels - 1])


def loss_in_float64(margin, features, centers):
    norms = np.linalg.norm(features, axis=1)
    logits = features / norms[:, None] @ (centers / np.linalg.norm(centers, axis=1, keepdims=True)).T
    target = margin(logits[np.arange(BATCH), LABELS], norms)
    images = np.arange(BATCH)
    logits[images, LABELS], penalty = target if isinstance(target, tuple) else (target, 0)
    return np.mean(np.log(np.exp(SCALE * logits).sum(1)) - SCALE * logits[images, LABELS] + penalty)


def assert_step_follows(formula, **options):
    """One SGD step moves all parameters by the finite differences of `formula(cosine, norm, noise, *own)`."""
    main = paddle.static.Program()
    startup = paddle.static.Program()
    random = np.random.default_rng(0)
    # Near their centres, so that no angle passes pi, and some beyond either end of MagFace's lengths.
    centers = random.normal(size=(CLASSES, DIM)).astype("float32")
    start = centers[LABELS] + 0.5 * random.normal(size=(BATCH, DIM))
    start *= (np.array([4, 15, 30, 60, 100, 150]) / np.linalg.norm(start, axis=1))[:, None]
    with paddle.static.program_guard(main, startup), paddle.static.scope_guard(paddle.static.Scope()):
        given = paddle.nn.initializer.Assign(start.astype("float32"))
        features = paddle.create_parameter([BATCH, DIM], "float32", default_initializer=given)
        head = plsc.LargeScaleClassifier(CLASSES, DIM, 1.0, scale=SCALE, **options)
        loss = head(collectives.own_part(features), collectives.own_part(paddle.assign(LABELS)))
        draws = [op.result(0) for op in main.global_block().ops if ir.kind(op) == "gaussian"]
        own = [each.name for each in main.global_block().all_parameters() if each.shape == [1]]
        step = plsc.minimize(paddle.optimizer.SGD(10.0), loss)
        executor = paddle.static.Executor()
        held = head.store.classes
        executor.run(startup)
        paddle.seed(job.rank())
        head.store.assign(held.start, {"centers": centers[held.start : held.stop, None]})

        def state():
            shards = job.all_gather_array(head.centers())
            return [scope.read(features.name), np.concatenate(shards)[:CLASSES], *map(scope.read, own)]

        before = [array.astype(float) for array in state()]
        value, *noise = executor.run(main, fetch_list=[loss, *draws])
        after = state()
    noise = job.all_gather_array(noise[0])[0] if noise else None

    def expected():
        return loss_in_float64(lambda *given: formula(*given, noise, *before[2:]), *before[:2])

    np.testing.assert_allclose(value, expected(), rtol=1e-5)
    for array, moved in zip(before, after, strict=True):
        slopes = np.empty_like(array)
        for place in np.ndindex(array.shape):
            array[place] += 1e-5
            above = expected()
            array[place] -= 2e-5
            slopes[place] = (above - expected()) / 2e-5
            array[place] += 1e-5
        np.testing.assert_allclose((array - moved) / 10, slopes, atol=1e-4 * abs(slopes).max())
    return step, noise


def margin_that_reads_the_norm(**options):
    return assert_step_follows(lambda cosine, norm, _: by_norm(cosine, norm), loss=by_norm, **options)


def margin_with_a_parameter(**options):
    def learnt(cosine, norm):
        return cosine - paddle.create_parameter(
            [1], "float32", default_initializer=paddle.nn.initializer.Constant(0.2)
        )

    return assert_step_follows(lambda cosine, norm, _, margin: cosine - margin, loss=learnt, **options)


def magface(**options):
    def paper(cosine, norm, _):
        lowest = 10
        highest = 110
        least_margin = 0.40
        most_margin = 0.80
        weight = 35
        length = np.clip(norm, lowest, highest)
        margin = (most_margin - least_margin) / (highest - lowest) * (length - lowest) + least_margin
        return np.cos(np.arccos(cosine) + margin), weight * (1 / length + length / highest**2)

    return assert_step_follows(paper, loss="MagFace", **options)


def elasticface(**options):
    def arc(cosine, _, noise):
        return np.cos(np.arccos(cosine) + 0.5 + 0.05 * noise)

    def cos(cosine, _, noise):
        return cosine - (0.35 + 0.05 * noise)

    assert_step_follows(cos, loss="ElasticFace", margin2=0, margin3=0.35, **options)
    step, noise = assert_step_follows(arc, loss="ElasticFace", **options)
    assert len(set(noise)) == BATCH
    return step, noise


MARGINS = margin_that_reads_the_norm, margin_with_a_parameter, magface, elasticface
