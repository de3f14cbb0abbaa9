"""Small sets for the tests. The RecordIO writer here is independent of the product's."""

import io
import struct

import numpy as np
from PIL import Image

MAGIC = struct.pack("<I", 0xCED7230A)


def noise(seed, size=8):
    return np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8)


def encode(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def write_files(root, paths):
    """File i holds `noise(i)`, as a PNG whatever its name."""
    for seed, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(encode(noise(seed)))
    return root


def write_tree(root, classes=4, per_class=5):
    return write_files(root, [f"person{c:02}/{i:02}.png" for c in range(classes) for i in range(per_class)])


def record(key, label, image=b""):
    if isinstance(label, list):
        payload = struct.pack(f"<IfQQ{len(label)}f", len(label), 0, key, 0, *label) + image
    else:
        payload = struct.pack("<IfQQ", 0, label, key, 0) + image
    parts = [b""]
    for start in range(0, len(payload), 4):
        if payload[start : start + 4] == MAGIC:
            parts.append(b"")
        else:
            parts[-1] += payload[start : start + 4]
    flags = [0] if len(parts) == 1 else [1] + [2] * (len(parts) - 2) + [3]
    return b"".join(
        MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(flags, parts, strict=True)
    )


def write_rec(root, records, idx=True):
    """`records` are (key, label or list of labels, image bytes)."""
    root.mkdir(parents=True, exist_ok=True)
    content = b""
    lines = []
    for key, label, image in records:
        lines.append(f"{key}\t{len(content)}\n")
        content += record(key, label, image)
    (root / "train.rec").write_bytes(content)
    if idx:
        (root / "train.idx").write_text("".join(lines))
    return root


def contents(dataset):
    """The class name and encoded bytes of every image."""
    return [(dataset.class_names[label], dataset.images.read(i)) for i, label in enumerate(dataset.labels)]
