"""The builder: when it builds again, and what its key relies on."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from plsc.kernels import build

KERNELS = build.KERNELS
FAMILIES = build.families("cpu") | build.families("gpu")


def compiler_script(path, version="1.0", pause=0):
    """It writes its output at once, and notes each compilation in the file `builds` beside it."""
    path.write_text(
        "#!/bin/sh\n"
        'case "$*" in\n'
        f"  *-dM*|--version) echo compiler {version}; exit;;\n"
        f'  *" -c "*) echo >> {path.parent}/builds; sleep {pause};;\n'
        "esac\n"
        "for output; do :; done\n"
        'echo built > "$output"\n'
    )
    path.chmod(0o755)
    return path


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A copy of the kernels, which the builder uses with an empty cache and that compiler."""
    copy = shutil.copytree(KERNELS, tmp_path / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(build, "KERNELS", copy)
    monkeypatch.setenv("PLSC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(compiler_script(tmp_path / "compiler")))
    return copy


def builds(folder):
    return len((folder / "builds").read_text())


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_an_edit_gives_another_library_unless_it_is_in_another_family(family, sources):
    toolchain = build.for_cpu()
    files = [path for path in sources.rglob("*") if path.is_file() and path.suffix != ".py"]
    library = build.library(family, toolchain)
    for path in files:
        path.write_text(path.read_text() + "// edited\n")
        before = library
        library = build.library(family, toolchain)
        is_foreign = path.relative_to(sources).parts[0] in FAMILIES - {family}
        assert (library == before) == is_foreign, path


def test_an_edited_binding_gives_another_library(sources, tmp_path):
    header = tmp_path / "binding/deeper/header.h"
    header.parent.mkdir(parents=True)
    header.write_text("int one;\n")
    toolchain = build.for_cpu().extended(headers=[tmp_path / "binding"])
    before = build.library("head", toolchain)
    header.write_text("int two;\n")
    assert build.library("head", toolchain) != before


def test_another_flag_compiler_or_version_gives_another_library(sources, tmp_path, monkeypatch):
    usual = build.for_cpu()
    toolchains = [usual, usual.extended(compile=["-O1"]), usual.extended(link=["-s"])]
    compiler_script(tmp_path / "compiler", version="2.0")
    toolchains.append(build.for_cpu())
    monkeypatch.setenv("CXX", str(compiler_script(tmp_path / "other")))
    toolchains.append(build.for_cpu())

    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    for version in ("12.6", "13.0"):
        compiler_script(tmp_path / "bin/nvcc", version)
        toolchains += [build.for_cuda("sm_80"), build.for_cuda("sm_90")]
    assert len({build.library("head", toolchain) for toolchain in toolchains}) == len(toolchains)


def test_a_library_is_built_once_unless_it_is_truncated(sources, tmp_path):
    library = build.library("head", build.for_cpu())
    assert build.library("head", build.for_cpu()) == library
    assert builds(tmp_path) == 1
    library.write_bytes(b"")
    assert build.library("head", build.for_cpu()).read_text() == "built\n"


@pytest.mark.system
def test_ranks_that_start_together_build_once(sources, tmp_path):
    compiler_script(tmp_path / "compiler", pause=1)
    script = (
        "from plsc.kernels import build; print(build.library('head', build.for_cpu()).read_text(), end='')"
    )
    command = [sys.executable, "-c", script]
    ranks = [subprocess.Popen(command, cwd=KERNELS.parents[1], stdout=subprocess.PIPE) for _ in range(3)]
    assert [rank.communicate()[0] for rank in ranks] == [b"built\n"] * 3
    assert builds(tmp_path) == 1


def included_by(path):
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', path.read_text(), re.MULTILINE):
        found = [folder / name for folder in (path.parent, KERNELS) if (folder / name).is_file()]
        yield from (Path(os.path.normpath(header)) for header in found[:1])


def test_only_a_family_itself_includes_its_headers():
    """A library's key leaves the other families out, so such a header could change without a new build."""
    sources = [path for path in KERNELS.rglob("*") if path.suffix in (".h", ".cc", ".cuh", ".cu")]
    includes = [(path, header) for path in sources for header in included_by(path)]
    assert includes
    for path, header in includes:
        owner = header.relative_to(KERNELS).parts[0]
        assert owner not in FAMILIES or path.is_relative_to(KERNELS / owner), f"{path} includes {header}"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the instruction is x86's")
def test_a_processor_with_bfloat16_products_gets_their_instruction(tmp_path):
    source = tmp_path / "sweep.cc"
    source.write_text('#include "head/cpu/forward.h"\nauto sweep = &plsc::sweep_forward<float>;\n')
    flags = ["-std=c++17", "-O1", "-march=cooperlake", f"-I{KERNELS}", "-S", "-o-"]
    assert "vdpbf16ps" in build.run_compiler([*build.cpu_compiler(), *flags, str(source)])
