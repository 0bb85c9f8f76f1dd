import json
import random

import datasets
import pytest

from loraworks import DataError, LoraworksError
from loraworks.data.readers import plain_text
from tests.data import samples
from tests.data.samples import FILES, PAIRS, ROWS, read
from tests.support import tiny

EXPECTED = [tiny.chat(*pair) for pair in PAIRS]


def saved(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_records(tmp_path, name):
    records, tally = read(saved(tmp_path, name, FILES[name]))
    assert records == EXPECTED
    assert any("read as windows-1252" in note for note in tally.notes) == ("cp1252" in name)


@pytest.mark.parametrize("name", ["a.yaml", "a.xml", "a.txt"])
def test_the_report_says_when_a_structured_format_is_read_as_plain_text(tmp_path, name):
    records, tally = read(saved(tmp_path, name, "- question: Tea?\n  answer: Yes.\n"))
    assert len(records) == 1
    assert any("read as plain text" in note for note in tally.notes) == (name != "a.txt")


def test_a_folder_is_its_files_in_order(tmp_path):
    (tmp_path / "b").mkdir()
    for name, content in {
        "a.jsonl": samples.jsonl(ROWS[:2]),
        "b/test.parquet": samples.parquet(ROWS[2:]),
        ".DS_Store": b"\0",
        "x.png": b"\0",
    }.items():
        saved(tmp_path, name, content)
    records, tally = read(tmp_path)
    assert records == EXPECTED
    assert ["meant to be held out" in tally.notes[0], "1 picture(s) are named by no" in tally.notes[1]] == [
        True,
        True,
    ]


def test_a_saved_dataset_is_read_by_split_with_its_label_names(tmp_path):
    labelled = datasets.Dataset.from_list([{"text": "tea?", "label": 1}]).cast_column(
        "label", datasets.ClassLabel(names=["a", "b"])
    )
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS), other=labelled).save_to_disk(
        tmp_path / "saved"
    )
    labelled.to_parquet(tmp_path / "labelled.parquet")
    assert read(tmp_path / "saved")[0] == read(tmp_path / "saved/train")[0] == EXPECTED
    assert (
        read(tmp_path / "saved", dataset_split="other")[0]
        == read(tmp_path / "labelled.parquet")[0]
        == [tiny.chat("tea?", "b")]
    )
    with pytest.raises(DataError, match="train, other"):
        read(tmp_path / "saved", dataset_split="test")
    state = tmp_path / "saved/other/state.json"
    state.write_text(state.read_text().replace("data-00000", "../train/data-00000"))
    with pytest.raises(DataError, match="outside the dataset"):
        read(tmp_path / "saved/other")


def test_a_hub_layout_is_read_by_name_config_and_split(tmp_path, monkeypatch, command):
    """`datasets` takes a folder named like the repository in place of the hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (repository := tmp_path / "Salesforce/wikitext").mkdir(parents=True)
    files = {
        "wikitext-2-raw-v1": {"train": [{"text": ""}, {"text": "A line."}]},
        "pairs": {"train": ROWS[:1], "test": ROWS},
    }
    configs = [
        {"config_name": c, "data_files": [{"split": s, "path": f"{c}-{s}.parquet"} for s in splits]}
        for c, splits in files.items()
    ]
    saved(repository, "README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for config, splits in files.items():
        for split, rows in splits.items():
            saved(repository, f"{config}-{split}.parquet", samples.parquet(rows))
    assert (
        read(None, dataset_name="Salesforce/wikitext", dataset_config="pairs", dataset_split="test")[0]
        == EXPECTED
    )
    shorthand = command("data", "wikitext", "--jsonl")
    assert shorthand.lines() == [{"text": "A line."}]
    assert "1 row(s) dropped: blank text" in shorthand.err
    with pytest.raises(DataError, match="dataset_config"):
        read(None, dataset_name="Salesforce/wikitext", dataset_config="other")
    outside = saved(tmp_path, "secret.parquet", samples.parquet())
    card = repository / "README.md"
    card.write_text(card.read_text().replace("pairs-test.parquet", str(outside)))
    with pytest.raises(DataError, match="Cannot load the dataset"):
        read(None, dataset_name="Salesforce/wikitext", dataset_config="pairs", dataset_split="test")


def test_arrow_does_not_give_a_call_the_keys_of_the_others(tmp_path):
    def row(**arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        tool = {
            "type": "function",
            "function": {"name": "f", "parameters": {key: {"type": "string"} for key in arguments}},
        }
        return {
            "messages": [
                {"role": "user", "content": "go"},
                {"role": "assistant", "content": "", "tool_calls": [call]},
            ],
            "tools": [tool],
        }

    rows = [row(part=88), row(day="Friday")]
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "saved")
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").save_to_disk(tmp_path / "as-json")
    for path in (
        saved(tmp_path, "a.parquet", samples.parquet(rows)),
        tmp_path / "saved",
        tmp_path / "as-json",
    ):
        assert read(path)[0] == rows


def test_a_very_long_cell_and_a_late_number_keep_their_text(tmp_path):
    long = "x" * 1_000_000
    assert read(saved(tmp_path, "a.csv", f"q,a\nb,{long}\n"))[0] == [tiny.chat("b", long)]
    assert (
        read(saved(tmp_path, "a.json", json.dumps([{"q": "b", "a": long}] * 3)))[0]
        == [tiny.chat("b", long)] * 3
    )
    late = '{"q": "b", "a": "c"}\n' * 500 + '{"q": 1e3, "a": 1.50}'
    assert read(saved(tmp_path, "a.jsonl", late))[0][-1] == tiny.chat("1e3", "1.50")


def test_a_table_with_no_header_is_read_by_position(tmp_path):
    path = saved(tmp_path, "a.tsv", '"Tea" she said\t4\tx1\nNo\t7,2\tx2\n')
    with pytest.raises(DataError, match=r"columns\.prompt=1"):
        read(path)
    assert read(path, columns={"prompt": 1, "completion": 2})[0] == [
        tiny.chat('"Tea" she said', "4"),
        tiny.chat("No", "7,2"),
    ]


@pytest.mark.parametrize("count", [1, 2])
def test_a_row_that_starts_with_a_list_of_objects_is_no_wrapper(tmp_path, count):
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]} | tiny.chat("q", "a")
    assert read(saved(tmp_path, "a.jsonl", samples.jsonl([tools] * count)))[0] == [tools] * count
    passages = samples.jsonl([{"found": [{"text": "x"}], "q": "q", "a": "a"}] * count)
    assert read(saved(tmp_path, "a.jsonl", passages))[0] == [tiny.chat("q", "a")] * count


def test_one_known_word_in_a_row_does_not_make_a_header(tmp_path):
    path = saved(tmp_path, "a.csv", "utterance,intent\nCall mum,call\nWrite to her,text\nPlay jazz,music\n")
    with pytest.raises(DataError, match='"utterance", "intent"'):
        read(path)
    assert len(read(path, columns={"prompt": 1, "completion": 2})[0]) == 4
    prose = "Text, images and sound\nOne, two, three.\n"
    assert read(saved(tmp_path, "a.txt", prose))[0] == [{"text": prose}]
    assert "no name" in read(saved(tmp_path, "b.csv", "q,a,\nHi,Hello,checked\n"))[1].notes[0]


def test_a_long_text_is_read_whole_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(plain_text, "CHUNK_CHARS", 50)
    text = "# Title\n\n" + "word " * 40 + "\n" + "x" * 120 + "\nend\n"
    records, _ = read(saved(tmp_path, "a.md", text.replace("\n", "\r\n")))
    assert len(records) > 3
    assert "".join(record["text"] for record in records) == text


def test_another_script_needs_its_encoding_named(tmp_path):
    path = saved(tmp_path, "a.csv", samples.table(rows=[("Где выход?", "Слева")]).encode("cp1251"))
    with pytest.raises(DataError, match="encoding=cp1251"):
        read(path)
    saved(tmp_path, "b.csv", path.read_text("cp1251"))  # the same in UTF-8
    assert read(tmp_path, encoding="cp1251")[0] == [tiny.chat("Где выход?", "Слева")] * 2


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", "\n \n", "a.jsonl is empty"),
        ("a.csv", "question,answer\n", "a.csv is empty"),
        ("a.csv", 'q,a\n"two\nlines",b\nc,d,e\n', "line 4: it has 3 cells"),
        ("a.csv", 'q,a\nb,c\nd,"open\ne,f\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "q,a\nb,\n", "line 2: the answer is empty"),
        ("a.csv", "q,a\né,é\nb,".encode() + b"\xff\n", "line 3: it has bytes that are not valid text"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: it has bytes that are not valid text"),
        ("a.jsonl", '{"text": "cut\n{"text": "b"}\n[1]\n', "2 bad rows:\na.jsonl line 1: .*\na.jsonl line 3"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}\n]', "line 3: it is not valid JSON"),
        ("a.json", '[{"text": "a"},', "not valid JSON"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', 'both "train" and "test"'),
        ("a.jsonl.gz", FILES["clean.jsonl.gz"][:-20], "cut short"),
        ("a.xlsx", "q,a\nb,c\n", "not a xlsx file"),
        ("a.zip", samples.zipped({"../../a.jsonl": samples.jsonl()}), "points outside the archive"),
        ("a.jsonl", bytes(range(256)) * 4, "binary file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_fault_names_its_place_and_cause(tmp_path, name, content, words):
    with pytest.raises(DataError, match=words):
        read(saved(tmp_path, name, content))


def test_the_first_twenty_bad_rows_are_listed_or_all_are_counted(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"text": "a"}\n{oops\n' * 30)
    with pytest.raises(DataError, match="more than 20 bad rows") as refused:
        read(path)
    assert [line.split(":")[0] for line in refused.value.message.splitlines()[1:-1]] == [
        f"a.jsonl line {n}" for n in range(2, 42, 2)
    ]
    records, tally = read(path, skip_invalid_rows=True)
    assert (len(records), tally.rows, tally.dropped) == (30, 60, {"invalid": 30})


@pytest.mark.parametrize("seed", range(4))
def test_damaged_files_give_only_our_errors(tmp_path, seed):
    rng, outcomes = random.Random(seed), set()
    for name, content in FILES.items():
        for _ in range(6):
            data = bytearray(content)
            for _ in range(rng.randint(1, 4)):
                at = rng.randrange(min(len(data), rng.choice([40, 300, 10**6])) + 1)
                data[at : at + rng.choice([0, 1, 9, 10**6])] = rng.choice(
                    [b"", rng.randbytes(2), b'"', b"[", b"}", b"\n", b"\0", b"null"]
                )
            try:
                read(saved(tmp_path, name, bytes(data)), skip_invalid_rows=rng.random() < 0.5)
                outcomes.add("read")
            except LoraworksError as error:
                outcomes.add("refused")
                error.message.encode()
                # The catch-all is for other libraries' formats. Our own parsers must not need it.
                assert "cannot be read (" not in error.message or name.endswith(
                    (".gz", ".zip", ".xlsx", ".parquet")
                )
    assert outcomes == {"read", "refused"}
