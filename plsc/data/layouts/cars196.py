"""Stanford Cars, as one table with a column `test` beside car_ims, or as the devkit beside two folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from plsc.data.columns import truth
from plsc.data.layouts.layout import Layout, Part, line_of, records
from plsc.data.rows import Row
from plsc.errors import UserError
from plsc.importing import require_extra

_HEADINGS = {"bbox_x1", "bbox_y1", "bbox_x2", "bbox_y2", "class", "test"}
_PATH_HEADINGS = ("relative_im_path", "fname", "image")


def _is_signature(part: Path) -> bool:
    return part.suffix == ".mat" or set(line_of(part, 0)) >= _HEADINGS


def _annotations(file: Path) -> list[dict[str, str]]:
    if file.suffix != ".mat":
        header = line_of(file, 0)
        return [dict(zip(header, cells, strict=True)) for cells in records(file, len(header), 1)]
    require_extra("matlab", "scipy")
    from scipy.io import loadmat

    try:
        found = loadmat(file, simplify_cells=True)["annotations"]
        return [{name: str(value) for name, value in each.items()} for each in found]
    except Exception as error:  # SciPy raises many kinds for a damaged file.
        raise UserError(f"{file} cannot be read as Stanford Cars' annotations: {error!r:.200}") from None


def _read(root: Path, part: Path) -> Iterator[Row]:
    of_devkit = next((name for name in ("cars_train", "cars_test") if part.name.startswith(name)), None)
    for each in _annotations(part):
        path = next((each[name] for name in _PATH_HEADINGS if name in each), None)
        is_test = truth(each.get("test", ""))
        if path is None or "class" not in each or (is_test is None and not of_devkit):
            raise UserError(
                f"{part}: expected an image, a `class` and a `test` of 1 or 0, found {each!r:.200}"
            )
        if of_devkit:
            split = ""
        elif is_test:
            split = "test"
        else:
            split = "train"
        yield Row(f"{of_devkit or 'car_ims'}/{os.path.basename(path)}", each["class"], split)


CARS196 = Layout(("cars196",), [Part(["cars_annos.mat", "cars_annos.csv"])], _is_signature, _read)
CARS196_DEVKIT = Layout(
    ("cars196",),
    [
        Part(["devkit/cars_train_annos.mat"], "train"),
        Part(["devkit/cars_test_annos_withlabels.mat", "cars_test_annos_withlabels.mat"], "test"),
    ],
    _is_signature,
    _read,
)
