"""Finding the classes that are one identity, and training on them merged."""

import numpy as np
import pytest

from plsc.checkpoint import open_checkpoint
from plsc.data import merging, open_dataset
from plsc.errors import UserError
from plsc.search import near_pairs
from plsc.search.chance import pairs_beyond_chance
from tests.evaluation.direct import unit
from tests.people import command, pixel_model, table, write_people
from tests.training.runs import train


def test_people_in_two_folders_are_found_and_merged(tmp_path):
    first = write_people(tmp_path / "a", range(8), range(3))
    second = tmp_path / "b"
    write_people(first, [2], [3, 4], "=<again>/{shot}.png")
    write_people(second, [2, 5, 20], [5, 6])
    (second / "p5/broken.png").write_bytes(b"no image")
    output = tmp_path / "pairs.csv"
    model = pixel_model(tmp_path)
    command(f"dataset duplicates {first} {second} --model {model} --threshold 0.8 --output {output}")
    assert {(row["first"], row["second"]) for row in table(output)} == {
        *(("a/=<again>", "a/p2"), ("a/=<again>", "b/p2"), ("a/p2", "b/p2"), ("a/p5", "b/p5"))
    }
    page = output.with_suffix(".html").read_text()
    assert "=&lt;again&gt;" in page and "<again>" not in page and page.count("data:image/jpeg") == 20
    run = train(
        tmp_path / "run", data_dir=f"{first},{second}", num_classes=None, merge_classes=output, train_num=1
    )
    names = open_checkpoint(run).class_names()
    assert list(names) == ["a/=<again>", *(f"a/p{person}" for person in (0, 1, 3, 4, 5, 6, 7)), "b/p20"]
    report = (
        f"validation --checkpoint_dir {run} --data_dir {first},{second} --mislabelled_report {tmp_path}/s.csv"
    )
    command(report, status=2)
    command(f"{report} --merge_classes {output} --max_angle 0.001")
    assert {row["class"] for row in table(tmp_path / "s.csv") if "/p2/" in row["image"]} == {"a/=<again>"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("people")
    for person, name in enumerate(("007", "=b", "Zo\xeb, Ann", "d", "e")):
        write_people(root, [person], range(2), name + "/{shot}.png")
    return open_dataset(root)


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff"first","second","cosine"\r\n"007","d",0.9\r\n"\'=b","Zo\xeb, Ann",0.8\r\n',
        "first;second;cosine;note\r\n7;d;0,9;sure\r\n;;;\r\n;;0,85;not the same\r\n=b;Zo\xeb, Ann;0,8;\r\n",
        'Checked on Monday\nCosine\tSecond\tFirst\n0.9\t7 \td\n\n0.8\t"Zoe\u0308, Ann"\t\'=b',
    ],
)
def test_a_table_reads_as_spreadsheets_save_it(dataset, text, tmp_path):
    (tmp_path / "pairs.csv").write_bytes(text.encode())
    merged, new_ids = merging.merged(dataset, tmp_path / "pairs.csv")
    folders = [merged.describe(index).split("/")[-2] for index in range(len(merged))]
    assert dict(zip(folders, (merged.class_names[each] for each in merged.labels), strict=True)) == {
        **{"007": "007", "d": "007", "=b": "=b", "Zo\xeb, Ann": "=b", "e": "e"}
    }
    assert (len(merged), len(new_ids), len(set(new_ids))) == (10, 5, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"007,d,0.9\n", "has no header"),
        (b"first,second\nd,e\n2-Jan,d\n", "line 3: the data has no class '2-Jan'"),
        (b"first,second\nd,\n", "line 2: one of the two classes is missing"),
        (b'first,second\nd,"Zo\xeb, Ann"\n', "not UTF-8"),
        ('first,second\nd,e\nd,7\n7,=b\ne,"Zo\xeb, Ann"\n'.encode(), "joins all classes"),
    ],
)
def test_a_table_that_cannot_be_meant_is_refused(dataset, content, message, tmp_path):
    (tmp_path / "pairs.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        merging.merged(dataset, tmp_path / "pairs.csv")


def test_a_table_without_rows_merges_nothing(dataset, tmp_path):
    (tmp_path / "pairs.csv").write_text("first,second,cosine\n")
    assert list(merging.merged(dataset, tmp_path / "pairs.csv")[0].class_names) == list(dataset.class_names)


def test_the_exact_search_finds_every_pair_and_the_index_nearly_all(monkeypatch):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(5000, 64))
    vectors[4500:] = vectors[:500] + 0.8 * vectors[4500:]
    vectors = unit(vectors).astype("f")
    vectors[7] = 0
    scores = np.triu(vectors.astype(float) @ vectors.T.astype(float), 1)
    expected = set(map(tuple, np.argwhere(scores > 0.6).tolist()))
    pairs, cosines = near_pairs.near_pairs(vectors, 0.6)
    assert set(map(tuple, pairs.tolist())) == expected and len(pairs) == len(expected) > 450
    np.testing.assert_allclose(cosines, np.sort(scores[scores > 0.6])[::-1], atol=1e-6)
    indexed = set(map(tuple, near_pairs.near_pairs(vectors, 0.6, exact_up_to=0)[0].tolist()))
    assert indexed <= expected and len(indexed) > 0.95 * len(expected)
    monkeypatch.setattr(near_pairs, "MOST_PAIRS", 100)
    with pytest.raises(UserError, match="raise the threshold"):
        near_pairs.near_pairs(vectors, 0.6)


@pytest.mark.parametrize("offset", [0, 4], ids=["centred", "all cosines high"])
@pytest.mark.parametrize("copies", [0, 1, 2])
def test_the_threshold_follows_the_set(offset, copies):
    random = np.random.default_rng(0)
    people = np.concatenate([np.arange(300), *[np.arange(40)] * copies])
    vectors = random.normal(size=(300, 128))[people] + random.normal(offset, 0.6, (len(people), 128))
    pairs, cosines, threshold = pairs_beyond_chance(unit(vectors).astype("f"))
    is_right = people[pairs[:, 0]] == people[pairs[:, 1]]
    assert is_right.sum() == (0, 40, 120)[copies] and (cosines > threshold).all()
    assert (~is_right).sum() <= 1 + 0.15 * len(pairs)


def test_the_printed_threshold_gives_the_same_list(in_tmp_path, capsys):
    write_people("a", range(20), range(3))
    write_people("b", [2, 5, 30], [5, 6])
    line = f"dataset duplicates a b --model {pixel_model('.')} --output pairs.csv"
    command(line)
    found = table("pairs.csv")
    assert {(row["first"], row["second"]) for row in found} == {("a/p2", "b/p2"), ("a/p5", "b/p5")}
    threshold = capsys.readouterr().out.split("the threshold ")[1].split()[0]
    command(f"{line} --threshold {threshold}")
    assert table("pairs.csv") == found
    command(line.replace("a b", "b"), 2)
    assert "give --threshold" in capsys.readouterr().err
