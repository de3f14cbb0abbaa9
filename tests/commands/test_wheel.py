import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.launching import ROOT, environment
from tests.training.runs import saved_steps

pytestmark = pytest.mark.system


def test_the_wheel_trains_the_quickstart_recipe_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    installed = tmp_path / "installed"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "output", "log", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    (wheel,) = source.glob("dist/*.whl")
    zipfile.ZipFile(wheel).extractall(installed)

    def files(root):
        found = (path for package in ("plsc", "passes") for path in (root / package).rglob("*.*"))
        return {path.relative_to(root) for path in found if path.suffix != ".pyc"}

    assert files(ROOT) <= files(installed)
    script = "import plsc.commands as c, sys; print(c.__file__); sys.exit(c.main())"
    flags = "train --config_file quickstart --train_num 2 --kernels native --do_validation_while_train False"
    done = subprocess.run(
        [sys.executable, "-c", script, *flags.split()],
        cwd=tmp_path,
        env=environment(PYTHONPATH=str(installed)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and done.stdout.startswith(str(installed)), done.stderr
    assert saved_steps(tmp_path / "output/quickstart") == [2]
