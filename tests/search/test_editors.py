"""Several editors of one gallery lose no enrolment, and bring nobody back."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import plsc
from plsc.search import gallery as module
from plsc.search.gallery_file import read_gallery
from tests.people import picture, pixel_model


@pytest.fixture
def model(in_tmp_path):
    return plsc.load(pixel_model("."), mirror=False)


def enrol(gallery, *people):
    for person in people:
        gallery.add(f"p{person}", [picture(person)])
    return gallery


def remove(model, file, name):
    gallery = plsc.Gallery.load(file, model)
    gallery.remove(name)
    gallery.save(file)


def test_a_removal_from_either_of_two_files_holds(model):
    enrol(plsc.Gallery(model), 0, 1, 2).save("first.npz")
    gallery = plsc.Gallery.load("first.npz", model)
    gallery.save("second.npz")
    remove(model, "first.npz", "p0")
    remove(model, "second.npz", "p1")
    enrol(plsc.Gallery.load("second.npz", model), 3).save("second.npz")
    enrol(gallery, 4)
    for file in ("second.npz", "first.npz", "second.npz"):
        gallery.save(file)
    for file in ("first.npz", "second.npz"):
        assert np.load(file)["identities"].tolist() == ["p2", "p3", "p4"]


def test_a_gallery_that_was_never_loaded_is_replaced_only_by_its_like_or_on_purpose(model):
    for _ in range(2):
        enrol(plsc.Gallery(model), 0, 1).save("gallery.npz")
    for people in ([0], [0, 2], [0, 1, 2]):
        with pytest.raises(plsc.UserError, match="overwrite=True"):
            enrol(plsc.Gallery(model), *people).save("gallery.npz")
    enrol(plsc.Gallery(model), 5).save("gallery.npz", overwrite=True)
    assert plsc.Gallery.load("gallery.npz", model).identities == ["p5"]


def test_editors_in_threads_keep_each_others_rows(model, tmp_path, monkeypatch):
    monkeypatch.setattr("plsc.search.gallery_file._ROWS_AT_ONCE", 4)
    editors = [plsc.Gallery.load("gallery.npz", model, missing_ok=True) for _ in range(2)]

    def edit(person):
        enrol(editors[person % 2], person).save("gallery.npz")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(edit, np.random.default_rng(0).permutation(23)))
    rows = read_gallery(tmp_path / "gallery.npz").rows
    assert rows.identities.tolist() == sorted(f"p{person}" for person in range(23))
    expected = model.embed([picture(int(name[1:])) for name in rows.identities])
    np.testing.assert_allclose(rows.embeddings, expected, atol=1e-6)


@pytest.mark.system
def test_a_fork_during_a_save_does_not_hang(model, monkeypatch):
    gallery = enrol(plsc.Gallery(model), 0)
    is_saving = threading.Event()
    may_end = threading.Event()
    monkeypatch.setattr(module, "write_gallery", lambda *_: (is_saving.set(), may_end.wait()))

    def child():
        assert gallery.identities == ["p0"]
        with pytest.raises(plsc.UserError, match="forked"):
            gallery.remove("p0")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(gallery.save, "gallery.npz")
        is_saving.wait(10)
        worker = multiprocessing.get_context("fork").Process(target=child)
        worker.start()
        worker.join(10)
        worker.kill()
        may_end.set()
    assert worker.exitcode == 0
