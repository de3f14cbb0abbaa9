"""Checks that hold on any number of ranks and any device."""

import numpy as np
import paddle

import passes
import plsc
from plsc import device, scope
from plsc.distributed import job


def _built(build):
    main = paddle.static.Program()
    startup = paddle.static.Program()
    with paddle.static.program_guard(main, startup), paddle.utils.unique_name.guard():
        return main, startup, build()


def top_k(classes=41, k=25, **options):
    """After some lazy steps, against float64."""
    head = plsc.LargeScaleClassifier(classes, 6, 0.3, **options)
    random = np.random.default_rng(job.rank())

    def training():
        loss = head(paddle.static.data("x", [4, 6]), paddle.static.data("y", [4], "int64"))
        plsc.minimize(paddle.optimizer.AdamW(0.01, weight_decay=0.1), loss)

    (main, startup, _) = _built(training)
    executor = paddle.static.Executor(device.current().place)
    predicting, _, prediction = _built(lambda: head.top_k(paddle.static.data("x", [-1, 6]), k))
    executor.run(startup)
    for _ in range(5):
        x = random.normal(size=(4, 6)).astype("float32")
        executor.run(main, {"x": x, "y": random.integers(classes, size=4)})
    found, logits, probabilities = executor.run(predicting, {"x": x[:3]}, list(prediction))

    def whole(own):
        sharded = options.get("model_parallel", True)
        return (np.concatenate(job.all_gather_array(np.ascontiguousarray(own))) if sharded else own).astype(
            float
        )

    centers = whole(head.centers()).reshape(classes, -1, 6)
    x = x[:3].astype(float)
    if options.get("bias"):
        expected = x @ centers[:, 0].T + whole(head.biases())
    else:
        units = [each / np.linalg.norm(each, axis=-1, keepdims=True) for each in (x, centers)]
        expected = 64 * np.einsum("bd,ckd->bck", *units).max(2)
    best = -np.sort(-expected)[:, :k]
    assert all(len(set(row)) == k for row in found)
    np.testing.assert_allclose(np.take_along_axis(expected, found, 1), best, atol=5e-5)
    np.testing.assert_allclose(logits, best, atol=5e-5)
    np.testing.assert_allclose(
        probabilities, np.exp(best) / np.exp(expected).sum(1, keepdims=True), atol=2e-5
    )


def input_table(optimizer="AdamW", with_head=True, fewest=0, **minimize):
    """Rewritten against not. Ranks look up different numbers of ids, at times none; one step overflows."""
    start = np.random.default_rng(0).normal(0, 0.3, (5000, 8)).astype("float32")

    def build():
        attr = paddle.ParamAttr("items", initializer=paddle.nn.initializer.Assign(start))
        table = paddle.nn.Embedding(*start.shape, padding_idx=0, weight_attr=attr)
        ids = paddle.static.data("ids", [4, 3], "int64")
        more = paddle.static.data("more", [-1], "int64")
        features = table(ids).sum(1) * paddle.static.data("size", [1]) + table(more).sum(0)
        rule = getattr(paddle.optimizer, optimizer)(0.02, weight_decay=0.05)
        if with_head:
            head = plsc.LargeScaleClassifier(60, 8, 0.3, loss="Softmax", sampling_correction=False)
            loss = head(features, paddle.static.data("y", [4], "int64"))
            plsc.minimize(rule, loss, **minimize)
            return loss
        loss = (
            (features - paddle.static.data("y", [4], "int64").astype("float32").mean() / 30).square().mean()
        )
        pairs = rule.backward(loss)
        paddle.distributed.all_reduce(pairs[0][1])
        rule.apply_gradients(pairs)
        return loss

    def train(rewrites):
        (main, startup, loss) = _built(build)
        random = np.random.default_rng(job.rank())
        with paddle.static.scope_guard(paddle.static.Scope()):
            if rewrites:
                (report,) = passes.optimize_tables(main, startup)
                assert not report.left, report
                lines = [line for line in str(main).splitlines() if "5000x8" in line]
                assert not [line for line in lines if '_grad"' in line or "all_" in line]
            executor = paddle.static.Executor(device.current().place)
            losses = []
            executor.run(startup)
            for step in range(12):
                feed = {"ids": random.integers(50, size=(4, 3)), "y": random.integers(60, size=4)}
                feed["more"] = random.integers(50, size=random.integers(fewest, 3))
                feed["size"] = np.array([np.inf if step == 4 and with_head else 1], "float32")
                losses += executor.run(main, feed, [loss])
            passes.catch_up(main)
            return np.array(losses), scope.read("items")

    for plain, rewritten in zip(train(False), train(True), strict=True):
        np.testing.assert_allclose(rewritten, plain, atol=2e-5)
    assert abs(plain - start).max() > 0.01
