import os
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks import results
from benchmarks.harness import Case, figures, floor, ours
from benchmarks.suites import TABLES
from plsc.errors import UserError
from plsc.timing.processes import Failed
from tests.launching import ROOT

FIGURE = results.Figure("head", "large", "plsc", "ours", 10.0, 9.0, 11.0, None, "a machine", "versions")


def test_the_ratio_is_to_the_fastest_peer_and_not_to_a_floor():
    others = [("slow", "peer", 80.0), ("fast", "peer", 20.0), ("products", "floor", 5.0)]
    case = [FIGURE, *(replace(FIGURE, contender=name, kind=kind, ms=ms) for name, kind, ms in others)]
    assert results.markdown(case).endswith("| 0.50 |")
    assert results.markdown([case[0], case[3]]).endswith("| 2.00 |")
    assert results.markdown([replace(FIGURE, contender="two", kind="variant", ms=1.0), *case[::-1]]).endswith(
        "| 0.50 |"
    )


def test_a_table_cannot_mix_machines():
    with pytest.raises(UserError, match="several machines"):
        results.markdown([FIGURE, replace(FIGURE, case="small", machine="another")])


def test_new_figures_replace_their_whole_case_and_keep_the_others(tmp_path):
    file = tmp_path / "results.csv"
    other = replace(FIGURE, case='small, "quoted"')
    elsewhere = replace(FIGURE, machine="another")
    results.record([FIGURE, replace(FIGURE, contender="dropped"), other, elsewhere], file)
    results.record([replace(FIGURE, ms=7.0)], file)
    assert results.read(file) == [replace(FIGURE, ms=7.0), other, elsewhere]


HEADER = results.FILE.read_bytes().splitlines(keepends=True)[0]


@pytest.mark.parametrize(
    "content",
    [
        b"only,one,line",
        b"\x89PNG\0",
        HEADER + b"a,b,c,ours,1,,,\n",
        HEADER + b"a,b,c,ours,1,,,,machine,versions,my remark\n",
        HEADER + b"a,b,c,ours,,,,,machine,versions\n",
    ],
)
def test_another_file_is_not_replaced(tmp_path, content):
    file = tmp_path / "notes.csv"
    file.write_bytes(content)
    with pytest.raises(UserError, match=r"notes\.csv is not a file of timings"):
        results.record([FIGURE], file)
    assert file.read_bytes() == content


def test_a_spreadsheets_file_is_updated_through_a_link(tmp_path):
    file = tmp_path / "results.csv"
    results.record([FIGURE], file)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b",,,\r\n")
    link = tmp_path / "link.csv"
    link.symlink_to(file)
    other = replace(FIGURE, case="small")
    results.record([other], link)
    assert results.read(file) == [FIGURE, other]
    assert sorted(tmp_path.iterdir()) == [link, file]


def test_the_recorded_cases_are_those_that_the_harness_times():
    recorded = {
        (row.table, row.case, row.contender, row.kind) for row in results.read() if row.table in TABLES
    }
    declared = {
        (table, case.name, contender.name, contender.kind)
        for table, cases in TABLES.items()
        for case in cases()
        for contender in case.contenders
    }
    assert recorded == declared


def test_a_failure_names_its_contender():
    case = Case("row", [ours(float, "0.25"), floor("broken", float, "no number")])
    with pytest.raises(Failed, match="row, broken: ValueError"):
        list(figures("table", case, 1, "machine", "versions"))


@pytest.mark.system
@pytest.mark.parametrize(("given", "passed_on"), [(None, "None"), ("1", "1"), ("3", "3")])
def test_contenders_get_the_users_thread_count_and_not_paddles(given, passed_on):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment |= {"OMP_NUM_THREADS": given} if given else {}
    script = "import paddle, plsc.launcher; print(plsc.launcher.child_environment().get('OMP_NUM_THREADS'))"
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == [passed_on]


@pytest.mark.system
def test_the_command_times_a_case_and_records_it(tmp_path):
    flags = ["data", "--match=list, 10,000", "--rounds=1", "--results", tmp_path / "results.csv"]
    environment = os.environ | {"PLSC_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "benchmarks", *flags], cwd=ROOT, env=environment, check=True)
    own, least = results.read(tmp_path / "results.csv")
    assert (own.kind, least.kind) == ("ours", "floor")
    assert own.ms > 0
    assert "paddlepaddle 3." in own.versions
