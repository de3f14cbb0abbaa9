"""The shortest programs that do the core of a command's job. They check nothing, and so are floors.

python -m benchmarks.baseline.scripts NAME ARGUMENT ...
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

BATCH = 64
ROWS_AT_ONCE = 2048


def open_session(model: str | Path):  # Its type would need the import that `decode` and `pack` avoid.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cv2.getNumberOfCPUs()
    return onnxruntime.InferenceSession(model, options)


def decode(folder: str) -> None:
    for file in Path(folder).rglob("*.jpg"):
        simplejpeg.decode_jpeg(file.read_bytes())


def pack(folder: str, output: str) -> None:
    with open(output, "wb") as packed:
        for file in sorted(Path(folder).rglob("*.jpg")):
            encoded = file.read_bytes()
            simplejpeg.decode_jpeg(encoded)
            packed.write(encoded)


def embed(model: str | Path, folder: str | Path) -> np.ndarray:
    session = open_session(model)
    (image,) = session.get_inputs()
    files = sorted(Path(folder).rglob("*.jpg"))
    rows = []
    for start in range(0, len(files), BATCH):
        photos = [simplejpeg.decode_jpeg(file.read_bytes()) for file in files[start : start + BATCH]]
        small = [cv2.resize(photo, image.shape[:1:-1], interpolation=cv2.INTER_AREA) for photo in photos]
        batch = cv2.dnn.blobFromImages(small, 1 / 127.5, mean=(127.5, 127.5, 127.5))
        rows.append(session.run(None, {image.name: batch})[0])
    embeddings = np.concatenate(rows)
    return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)


def multiply_all(rows: np.ndarray) -> None:
    """Every row's products with all rows."""
    out = np.empty((min(ROWS_AT_ONCE, len(rows)), len(rows)), np.float32)
    for start in range(0, len(rows), ROWS_AT_ONCE):
        part = rows[start : start + ROWS_AT_ONCE]
        np.matmul(part, rows.T, out=out[: len(part)])


def inference(model: str, folder: str, output: str) -> None:
    np.save(output, embed(model, folder))


def compare(model: str | Path, folder: str | Path) -> None:
    multiply_all(embed(model, folder))


def search(model: str, folder: str, gallery: str) -> None:
    stored = np.load(gallery)
    nearest = (embed(model, folder) @ stored["embeddings"].T).argmax(axis=1)
    print(stored["identities"][nearest])


if __name__ == "__main__":
    programs = {each.__name__: each for each in (decode, pack, inference, compare, search)}
    programs[sys.argv[1]](*sys.argv[2:])
