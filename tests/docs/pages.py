"""The docs' code blocks, and running them as a reader would, but for a few steps."""

import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import plsc
from plsc.backbones import Architecture
from plsc.commands import run
from plsc.convert.parts import slots_of
from plsc.convert.torch_files import write_state_dict
from plsc.convert.torch_names import arcface_torch_parts
from tests.backbones.weights import random_weights
from tests.launching import ROOT, environment

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(), re.M | re.S)
    return [(language, text) for language, text in found if language in languages]


def commands(text):
    return [words for line in text.replace("\\\n", " ").splitlines() if (words := shlex.split(line, True))]


def write_someones_weights(file):
    architecture = Architecture("FresResNet18", 32, 16)
    weights = random_weights(architecture)
    slots = slots_of(architecture)
    pairs = zip(slots, arcface_torch_parts(slots), strict=True)
    weights["linear.bias"] = np.zeros(architecture.embedding_size, "float32")  # only theirs has one
    theirs = {name: weights[slot.key_of(own)] for slot, part in pairs for own, name in part.names.items()}
    write_state_dict(file, {name: each.T if each.ndim == 2 else each for name, each in theirs.items()})


def shortened(words):
    """With a tenth of the steps that it names, or else a few, and `model.pt` in place of a download."""
    line = re.sub(r"hf:\S+ --image_size \d+", "model.pt", shlex.join(words))
    if "train" in words:
        line, named = re.subn(r"(--train_num \d+)0\b", r"\1", line)
        # A student has to learn its teacher's embeddings before it may search that model's gallery.
        few = " --train_num 100 --batch_size 16" if "distill" in words else " --train_num 4"
        line += " --num_workers 0" + few * (not named)
    return shlex.split(line)


def run_command(words):
    words = shortened(words)
    if words[0] == "plsc":
        assert run(words[1], words[2:]) == 0, shlex.join(words)
        return
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    scripts = Path(sys.executable).parent
    known = {"python": sys.executable, "$(which plsc)": shutil.which("plsc", path=scripts)}
    words = [known.get(word, word.replace("127.0.0.1:6170", f"127.0.0.1:{port}")) for word in words]
    done = subprocess.run(words, env=environment(), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    print(done.stdout)


def follow(page, run_command=run_command):
    """Run the page in the working folder, and return the names that its Python code defines."""
    names = {"__name__": "page"}
    train = plsc.train
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plsc, "train", lambda *given, **more: train(*given, train_num=4, **more), raising=False)
        for language, text in blocks(page, "sh", "python"):
            if file := re.match(r"# (\w+\.py)\n", text):
                Path(file[1]).write_text(text)
            elif language == "python":
                exec(text, names)
            else:
                for words in commands(text):
                    run_command(words)
    return names
