"""`plsc.load`, `plsc.evaluate` and `plsc.Gallery`, as a service uses them."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import plsc
from plsc.backbones import Architecture
from tests.export.checkpoints import write_checkpoint
from tests.launching import environment
from tests.people import command, picture, pixel_model, printed_json, write_people

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def in_a_new_process(code):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)], env=environment(), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-3000:]


def test_an_onnx_model_needs_no_paddle(tmp_path):
    write_people("people", range(3), range(2))
    in_a_new_process(f"""
        import sys, plsc
        model = plsc.load({str(pixel_model(tmp_path))!r})
        gallery = plsc.Gallery(model)
        gallery.add("ann", ["people/p0/0.png"])
        gallery.save("gallery.npz")
        assert plsc.Gallery.load("gallery.npz", model).search(["people/p0/1.png"])[0][0].identity == "ann"
        assert plsc.evaluate(model, "people")["rank1"] == 1
        assert "paddle" not in sys.modules
    """)


@pytest.mark.system
def test_threads_embed_beside_dynamic_graph_code(tmp_path, fresh_program):
    write_checkpoint(tmp_path / "run", Architecture("SmallNet", 8, 16))
    command("export --checkpoint_dir run --output_dir exported")
    in_a_new_process("""
        import logging, threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, plsc
        models = [plsc.load("run"), plsc.load("exported")]
        assert not logging.root.handlers
        import paddle
        images = np.random.default_rng(0).integers(256, size=(24, 16, 16, 3), dtype=np.uint8)
        expected = models[0].embed(images)
        modes = []

        def own_work():
            x = paddle.to_tensor([3.0], stop_gradient=False)
            (x * x).backward()
            modes.append(paddle.in_dynamic_mode() and x.grad.item() == 6)

        def embed(number):
            model = models[number % 2] if number % 8 else plsc.load("run")
            return model.embed(images[number : number + 1])[0]

        with ThreadPoolExecutor(4) as pool:
            found = [pool.submit(embed, number) for number in range(24)]
            while not all(each.done() for each in found):
                own_work()
                thread = threading.Thread(target=own_work)
                thread.start()
                thread.join()
        own_work()
        np.testing.assert_allclose([each.result() for each in found], expected, atol=1e-5)
        assert len(modes) > 2 and all(modes)
    """)


def test_python_gives_what_the_commands_give(tmp_path, capsys, fresh_program):
    write_checkpoint(tmp_path / "run", Architecture("SmallNet", 8, 16), mirror=True)
    write_people("people", range(4), range(3), side=20)
    model = plsc.load(tmp_path / "run")
    command("inference --model run --image_path people --output all.npz")
    paths, expected = (np.load("all.npz")[name] for name in ("paths", "embeddings"))
    for images in (paths.tolist(), list(map(Image.open, paths)), [np.array(Image.open(x)) for x in paths]):
        np.testing.assert_array_equal(model.embed(images), expected)
    np.testing.assert_array_equal(model.embed([Path(each).read_bytes() for each in paths]), expected)
    assert model.embed([]).shape == (0, 8)
    printed = printed_json("validation --model run --val_targets people --fars 0.1", capsys)
    assert plsc.evaluate(model, "people", fars=[0.1]) == printed["people"]


def test_a_gallery_takes_embeddings_and_a_threshold():
    model = plsc.load(pixel_model("."), mirror=False)
    gallery = plsc.Gallery(model)
    for person in range(3):
        rows = 7 * model.embed([picture(person, 0), picture(person, 1)])
        gallery.add_embeddings(f"p{person}", rows)
        rows[:] = 0
    gallery.save("gallery.npz")
    gallery = plsc.Gallery.load("gallery.npz", model)
    photos = [picture(1), picture(9)]
    for known, stranger in (
        gallery.search(photos, top_k=3, threshold=0.7),
        gallery.search_embeddings(model.embed(photos).tolist(), top_k=3, threshold=0.7),
    ):
        assert known == [("p1", pytest.approx(1), "")]
        assert stranger == [] and stranger.problem is None
    ((nearest,),) = gallery.search(photos[1:])
    assert gallery.search(photos[1:], threshold=nearest.cosine) == [[]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.embed("one.png"), "must be a list"),
        (lambda model: model.embed(["absent.png"]), "absent.png: No such file"),
        (lambda model: model.embed([picture(0) / 255]), "image 0 is float64"),
        (lambda model: model.embed([picture(0)], landmarks=[[1, 2]]), "five"),
        (lambda model: plsc.load("absent"), "absent does not exist"),
        (lambda model: plsc.evaluate(model, "absent"), "absent"),
        (lambda model: plsc.evaluate(model, "generated", fars=[2]), "fars must be"),
        (lambda model: plsc.Gallery(model).remove("ann"), "no identity 'ann'"),
        (lambda model: model.embed([b"text"]), "image 0: not an image"),
        (lambda model: model.embed(bytearray(b"text")), "must be a list"),
        (lambda model: plsc.Gallery(model).add_embeddings("ann", np.ones(48)), r"write \[row\]"),
        (lambda model: plsc.Gallery(model).add_embeddings("ann", np.ones((1, 47))), r"\[n, 48\]"),
        (lambda model: plsc.Gallery(model).add_embeddings("ann", np.zeros((1, 48))), "is zero"),
        (lambda model: plsc.Gallery(model).add_embeddings("ann", []), "no embeddings"),
        (lambda model: plsc.Gallery(model).search_embeddings(np.full((1, 48), np.inf)), "not finite"),
        (lambda model: plsc.Gallery(model).search([picture(0)], threshold=40), "from -1 to 1"),
    ],
)
def test_mistakes_are_exceptions(call, message, tmp_path):
    with pytest.raises(plsc.UserError, match=message):
        call(plsc.load(pixel_model(tmp_path)))
