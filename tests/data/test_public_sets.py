"""Small copies of the public sets, laid out as their authors do."""

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from scipy.io import savemat

from plsc.data import Hints, PairSet, open_dataset
from plsc.data.hints import Use
from plsc.data.packing import pack_dataset
from plsc.data.validation_sets import Search, open_validation_set
from plsc.errors import UserError
from tests.data.samples import encode, noise, write_files

# Three identities to train on, and two to test, each with four images from the cameras 1, 2, 1 and 2.
SHOTS = [(who, shot, shot % 2 + 1) for who in range(1, 6) for shot in range(4)]


def part_of(who, shot):
    return "train" if who <= 3 else "query" if shot == 0 else "gallery"


def write_lines(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))


def by_folders(root, folders, name):
    paths = [f"{folders[part_of(who, shot)]}/{name.format(who, camera, shot)}" for who, shot, camera in SHOTS]
    write_files(root, [*paths, f"{folders['gallery']}/{name.format(-1, 1, 0).replace('-001', '-1')}"])
    return paths


def market1501(root):
    folders = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
    by_folders(root, folders, "{:04d}_c{}s1_{:06d}_00.jpg")


def dukemtmc(root):
    folders = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
    by_folders(root, folders, "{:04d}_c{}_f{:07d}.jpg")


def veri(root):
    folders = {"train": "image_train", "query": "image_query", "gallery": "image_test"}
    paths = by_folders(root, folders, "{:04d}_c{:03d}_{:08d}_0.jpg")
    for folder in folders.values():
        names = [path.split("/")[1] for path in paths if path.startswith(folder)]
        write_lines(root / f"{folder.replace('image', 'name')}.txt", names)


def msmt17(root):
    lists = {"train": [], "val": [], "query": [], "gallery": []}
    files = []
    for who, shot, camera in SHOTS:
        part = part_of(who, shot)
        number = (who - 1) % 3
        path = f"{number:04d}/{number:04d}_{shot:03d}_{camera:02d}_0303noon_0015_0.jpg"
        lists["val" if part == "train" and shot == 3 else part].append(f"{path} {number}")
        files.append(f"{'train' if who <= 3 else 'test'}/{path}")
    write_files(root, files)
    for name, lines in lists.items():
        write_lines(root / f"list_{name}.txt", lines)


def vehicleid(root):
    write_files(root, [f"image/{who}{shot:06d}.jpg" for who, shot, _ in SHOTS])
    lines = [f"{who}{shot:06d} {who}" for who, shot, _ in SHOTS]
    for name, own in {"train_list": lines[:12], "test_list_800": lines[12:], "test_list_1600": lines}.items():
        write_lines(root / f"train_test_split/{name}.txt", own)


def cub200(root):
    paths = [f"{who:03d}.Bird/Bird_{shot}.jpg" for who, shot, _ in SHOTS]
    write_files(root / "images", paths)
    write_lines(root / "images.txt", [f"{at} {path}" for at, path in enumerate(paths, 1)])
    write_lines(root / "train_test_split.txt", [f"{at} {int(at <= 12)}" for at in range(1, 21)])


def cars_rows(root):
    write_files(root, [f"car_ims/{at:06d}.jpg" for at in range(20)])
    return [(f"car_ims/{at:06d}.jpg", 1, 2, 3, 4, who, int(who > 3)) for at, (who, _, _) in enumerate(SHOTS)]


CARS_HEADINGS = ["relative_im_path", "bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "test"]


def cars196(root):
    rows = np.array(cars_rows(root), [(name, object) for name in CARS_HEADINGS])
    savemat(root / "cars_annos.mat", {"annotations": rows})


def cars196_as_csv(root):
    write_lines(
        root / "cars_annos.csv", [",".join(map(str, row)) for row in [CARS_HEADINGS, *cars_rows(root)]]
    )


def sop(root):
    paths = [f"{('chair', 'lamp')[who % 2]}_final/{who}_{shot}.JPG" for who, shot, _ in SHOTS]
    write_files(root, paths)
    lines = [f"{at} {SHOTS[at][0]} {SHOTS[at][0] % 2} {path}" for at, path in enumerate(paths)]
    for name, own in {"train": lines[:12], "test": lines[12:], "info": lines}.items():
        write_lines(root / f"Ebay_{name}.txt", ["image_id class_id super_class_id path", *own])


def inshop(root):
    rows = [(f"img/MEN/id_{who}/{shot}.jpg", f"id_{who}", part_of(who, shot)) for who, shot, _ in SHOTS]
    write_files(root / "Img", [row[0] for row in rows])
    lines = ["20", "image_name item_id evaluation_status", *("{:<40} {} {}".format(*row) for row in rows)]
    write_lines(root / "Eval/list_eval_partition.txt", lines)


def oml(root):
    marks = {"train": "train,,", "query": "validation,True,False", "gallery": "validation,False,True"}
    write_files(root, [f"images/{who}_{shot}.jpg" for who, shot, _ in SHOTS])
    lines = [
        f"{who},images/{who}_{shot}.jpg,{marks[part_of(who, shot)]},kind{who % 2}" for who, shot, _ in SHOTS
    ]
    write_lines(root / "df.csv", ["label,path,split,is_query,is_gallery,category", *lines])


def counts(dataset):
    return (
        len(dataset),
        len(dataset.class_ends),
        None if dataset.cameras is None else len(set(dataset.cameras)),
    )


ACROSS_CAMERAS = [(6, 2, 2), (2, 2, 1)]
SEARCHED = [(6, 2, None), (2, 2, None)]
ALL_PAIRS = [(8, 2, None)]
SETS = {
    **dict.fromkeys([market1501, dukemtmc, veri, msmt17], ACROSS_CAMERAS),
    vehicleid: [(2, 2, None), (6, 2, None)],
    **dict.fromkeys([cub200, cars196, cars196_as_csv, sop], ALL_PAIRS),
    **dict.fromkeys([inshop, oml], SEARCHED),
}


@pytest.mark.parametrize("is_named", [False, True], ids=["by signature", "by name"])
@pytest.mark.parametrize("write", SETS, ids=lambda write: write.__name__)
def test_each_use_takes_its_own_split(write, is_named, tmp_path):
    write(tmp_path)
    layout = write.__name__.split("_")[0]
    hints = Hints(layout=layout if is_named else None, use=Use.TRAINING)
    trained = open_dataset(tmp_path, hints=hints)
    assert counts(trained)[:2] == (12, 3) and layout in trained.layout
    assert {trained.images.read(at) for at in range(12)} == {encode(noise(seed)) for seed in range(12)}
    found = open_validation_set(None, str(tmp_path), hints)
    parts = [found.gallery, found.probe] if isinstance(found, Search) else [found]
    assert list(map(counts, parts)) == SETS[write]


@pytest.mark.parametrize(
    ("write", "file", "expected"),
    [
        (veri, "name_query.txt", (2, 2, 1)),
        (msmt17, "list_val.txt", (3, 3, 1)),
        (vehicleid, "train_test_split/test_list_1600.txt", (20, 5, None)),
        (sop, "Ebay_test.txt", (8, 2, None)),
        (inshop, "Eval/list_eval_partition.txt", (12, 3, None)),
    ],
)
def test_one_list_of_a_set(write, file, expected, tmp_path):
    write(tmp_path)
    assert counts(open_dataset(tmp_path, file)) == counts(open_dataset(tmp_path / file)) == expected


def test_msmt17s_two_sides_are_different_people(tmp_path):
    msmt17(tmp_path)
    assert counts(open_dataset(tmp_path, hints=Hints(split=("train", "gallery")))) == (18, 5, 2)


def test_the_folders_can_be_declared_the_classes(tmp_path):
    sop(tmp_path)
    assert counts(open_dataset(tmp_path, hints=Hints(layout="folders"))) == (20, 2, None)
    with pytest.raises(UserError, match=r"has no images\.txt"):
        open_dataset(tmp_path, hints=Hints(layout="cub200"))
    with pytest.raises(UserError, match="must be one of market1501"):
        open_dataset(tmp_path, hints=Hints(layout="market"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n1,", "\nNaN,", "not a plain whole number"),
        (",train,", ",trian,", "trian"),
        (None, None, "is empty"),
    ],
)
def test_a_damaged_list_of_a_public_set_is_refused(old, new, message, tmp_path):
    oml(tmp_path)
    file = tmp_path / "df.csv"
    file.write_text(file.read_text().replace(old, new, 1) if old else "")
    with pytest.raises(UserError, match=message):
        open_dataset(tmp_path)


def test_packing_keeps_the_cameras(tmp_path):
    market1501(tmp_path / "market")
    (tmp_path / "market/bounding_box_test/0004_c2s1_000001_00.jpg").write_bytes(b"")
    source = open_dataset(tmp_path / "market", hints=Hints(split=("gallery",)))
    pack_dataset(source, tmp_path / "packed", 0.5)
    assert (
        open_dataset(tmp_path / "packed").cameras.tolist()
        == np.delete(source.cameras, 1).tolist()
        == [1, 2, 1, 2, 2]
    )


def test_joined_sets_keep_their_cameras(tmp_path):
    market1501(tmp_path / "a")
    market1501(tmp_path / "b")
    one = open_dataset(tmp_path / "a")
    both = open_dataset([tmp_path / "a", tmp_path / "b"])
    assert both.cameras.tolist() == 2 * one.cameras.tolist()


def test_cfp(tmp_path):
    for pose in ("frontal", "profile"):
        paths = [f"Data/Images/{who:03d}/{pose}/{shot:02d}.jpg" for who in range(3) for shot in range(2)]
        write_files(tmp_path, paths)
        lines = [f"{at} ../{path}" for at, path in enumerate(paths, 1)]
        write_lines(tmp_path / f"Protocol/Pair_list_{pose[0].upper()}.txt", lines)
    for protocol in ("FF", "FP"):
        for fold in range(1, 11):
            write_lines(tmp_path / f"Protocol/Split/{protocol}/{fold:02d}/same.txt", ["1,2"])
            write_lines(tmp_path / f"Protocol/Split/{protocol}/{fold:02d}/diff.txt", ["1,5"])
    assert counts(open_dataset(tmp_path)) == (12, 3, None)
    for split, pose in (((), "profile"), (("FF",), "frontal")):
        found = open_validation_set(None, str(tmp_path), Hints(split=split))
        assert found.same.tolist() == [True, False] * 10
        assert found.images.path(found.pairs[1, 1]) == f"{tmp_path}/Data/Images/002/{pose}/00.jpg"


def test_rfw(tmp_path):
    write_files(
        tmp_path / "data/Group", [f"m.0{who}/m.0{who}_000{shot}.jpg" for who in "ab" for shot in (1, 2)]
    )
    write_lines(tmp_path / "txts/Group/Group_pairs.txt", ["m.0a\t1\t2", "m.0a\t1\tm.0b\t2"])
    assert open_validation_set(None, str(tmp_path / "txts/Group/Group_pairs.txt")).same.tolist() == [
        True,
        False,
    ]


@pytest.mark.parametrize("file", ["lfw.parquet", "lfw/data-00000-of-00001.arrow"])
def test_cvlface(file, tmp_path):
    images = [encode(noise(seed)) for seed in range(4)]
    rows = [
        {"image": {"bytes": images[at], "path": None}, "index": at, "is_same": at < 2} for at in (2, 0, 3, 1)
    ]
    table = pyarrow.Table.from_pylist(rows)
    if file.endswith(".parquet"):
        pyarrow.parquet.write_table(table, tmp_path / file)
    else:
        (tmp_path / "lfw").mkdir()
        with pyarrow.ipc.new_stream(tmp_path / file, table.schema) as stream:
            stream.write_table(table)
    found = open_validation_set(tmp_path, "lfw")
    assert isinstance(found, PairSet) and found.same.tolist() == [True, False]
    assert [found.images.read(at) for at in found.pairs.ravel()] == images
