"""`loraworks predict` on a run's folder, against stock transformers and PEFT."""

import csv
import json

import pandas
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import loraworks
from loraworks.data.readers.sources import FileSource
from loraworks.data.tokens.tokenizing import Prompt
from loraworks.ipc.progress import Stopped
from loraworks.predictions.models import result_of_run
from loraworks.predictions.run import run_predictions
from loraworks.spec.prediction import PredictionOptions
from tests.support import classifier, tiny

TEXTS = [row["text"] for row in classifier.rows(1100, seed=5)]


@pytest.fixture
def predict(command, tmp_path):
    """Run the command, and return its result with the output's path."""

    def run(folder, file, *settings, output="out.jsonl"):
        overrides = [word for setting in settings for word in ("--set", setting)]
        done = command("predict", folder, file, "--output", tmp_path / output, "--json", *overrides)
        assert done.status == 0, done.err
        return json.loads(done.out), tmp_path / output

    return run


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@torch.no_grad()
def test_labels_and_probabilities_equal_plain_torch(classifier_run, predict, tmp_path):
    file = tiny.write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in TEXTS[:12]])
    rows = tiny.read_jsonl(predict(classifier_run, file, "top_labels=2")[1])
    trained, base = loraworks.load(classifier_run), classifier_run.parent / "bert"
    detailed, heads = (
        trained.predict(TEXTS[:12], probabilities=True),
        load_file(classifier_run / "adapter/heads.safetensors"),
    )
    model = PeftModel.from_pretrained(AutoModel.from_pretrained(base), classifier_run / "adapter").eval()
    tokenizer = AutoTokenizer.from_pretrained(base)
    for text, row, own, plain in zip(TEXTS, rows, detailed, trained.predict(TEXTS[:12]), strict=False):
        features = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        mood, topics, length = (heads[f"{n}.weight"] @ features + heads[f"{n}.bias"] for n in plain)
        mood = dict(zip(trained.labels["mood"], mood.softmax(0).tolist(), strict=True))
        topics = dict(zip(trained.labels["topics"], topics.sigmoid().tolist(), strict=True))
        likeliest, chosen = sorted(mood, key=mood.get, reverse=True), [t for t in topics if topics[t] > 0.5]
        assert plain == {"mood": likeliest[0], "topics": chosen, "length": pytest.approx(length.item(), 1e-4)}
        assert own["mood"]["probabilities"] == pytest.approx(mood, abs=1e-5)
        assert own["topics"]["probabilities"] == pytest.approx(topics, abs=1e-5)
        assert own["length"] == {"value": plain["length"]}
        assert {name: row[f"{name}_prediction"] for name in plain} == plain
        assert row["mood_probability"] == pytest.approx(mood[likeliest[0]], abs=1e-5)
        assert list(row["mood_probabilities"]) == likeliest[:2]
        assert row["topics_probability"] == pytest.approx([topics[name] for name in chosen], abs=1e-5)


def test_a_table_comes_back_whole_and_every_row_is_accounted_for(classifier_run, predict, tmp_path):
    texts = ["dog dog", "", "Total", "tea " * 9000, "=1+1", 'a "b",\nc', "-3.5"]
    table = pandas.DataFrame({"text": texts, "mood_prediction": "mine", "@id": ["007", *"abcdef"]})
    (file := tmp_path / "in.csv").write_text(table.to_csv() + "7,tea,too,many,cells\n8,bell,x,y\n")
    result, output = predict(classifier_run, file, output="out.csv")
    rows = read_csv(output)
    assert list(rows[0])[:6] == [
        "Unnamed: 0",
        "text",
        "mood_prediction",
        "'@id",
        "mood_prediction_2",
        "mood_probability",
    ]
    assert [row["text"] for row in rows] == [*texts[:4], "'=1+1", *texts[5:], "", "bell"]
    assert (rows[0]["mood_prediction"], rows[0]["'@id"]) == ("mine", "007")
    good = [text for text in (*texts, "bell") if text]
    assert [row["mood_prediction_2"] for row in rows if not row["prediction_error"]] == [
        each["mood"] for each in loraworks.load(classifier_run).predict(good)
    ]
    assert rows[1]["prediction_error"] == "in.csv line 3: the text is empty."
    assert rows[7]["prediction_error"].startswith("in.csv line 10: it has 5 cells")
    assert [number for number, row in enumerate(rows) if row["input_truncated"] == "true"] == [3]
    assert [result[name] for name in ("rows", "failed", "truncated")] == [9, 2, 1]
    assert len(result["notes"]) == 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


@pytest.mark.parametrize(
    ("name", "content", "settings", "texts"),
    [
        ("a.csv", 'text\ndog\n""\ntea\n', [], ["dog", "", "tea"]),
        ("a.txt", "dog, dog\n\ntea\n \n\n", [], ["dog, dog", "", "tea"]),
        ("a.csv", "Export\n\nid;Text;answer\n1;dog;x\n2;tea;y\n;;\n", [], ["dog", "tea"]),
        ("a.tsv", "1\tdog\n2\ttea\n", ["columns.text=2"], ["dog", "tea"]),
        ("a.jsonl", '{"a": {"b": "dog"}, "c": "tea"}\n{"a": \n', ["columns.text={a.b} {c}"], ["dog tea", ""]),
    ],
)
def test_each_row_of_the_input_has_one_in_the_output(
    classifier_run, predict, tmp_path, name, content, settings, texts
):
    (tmp_path / name).write_text(content)
    rows = tiny.read_jsonl(predict(classifier_run, tmp_path / name, *settings)[1])
    assert [bool(row["prediction_error"]) for row in rows] == [not text for text in texts]
    assert [row["length_prediction"] for row in rows if not row["prediction_error"]] == [
        each["length"] for each in loraworks.load(classifier_run).predict(list(filter(None, texts)))
    ]


@pytest.mark.parametrize(
    ("separator", "encoding", "written"),
    [(";", "cp1252", "utf-8-sig"), (",", "utf-8-sig", "utf-8-sig"), (";", "utf-8", "utf-8")],
)
def test_a_csv_comes_back_as_its_spreadsheet_opens_it(
    classifier_run, predict, tmp_path, separator, encoding, written
):
    header, row = separator.join(["id", "text", "price"]), separator.join(["007", "tea in the café", "3 €"])
    (file := tmp_path / "in.csv").write_text(f"{header}\n{row}\n", encoding)
    lines = predict(classifier_run, file, output="out.csv")[1].read_bytes().splitlines()
    assert lines[0].startswith(f"{header}{separator}mood_prediction".encode(written))
    assert lines[1].decode().startswith(row + separator)


def test_jsonl_keeps_values_as_they_were_written(classifier_run, predict, tmp_path):
    own = '{"text": "=dog é", "price": 1.50, "id": 123456789012345678901234567890, "a": {"b": [null, true]}'
    own += r', "cut": "half an emoji \ud83d"'
    (tmp_path / "in.jsonl").write_text(own + "}\n")
    assert (
        predict(classifier_run, tmp_path / "in.jsonl")[1].read_text().startswith(f'{own}, "mood_prediction"')
    )


@pytest.mark.parametrize(
    ("content", "arguments", "words"),
    [
        (
            "id,body\n1,dog\n",
            [],
            'needs a "text" column for the model to read, but the columns are "id", "body"',
        ),
        ("id,body\n1,dog\n", ["--set", "columns.text=bdy"], 'columns.text="bdy", but the columns are "id"'),
        ("text\n", [], "in.csv is empty"),
        (
            "id,text\n1,\n2, \n",
            [],
            "No row of in.csv could be predicted on:\nin.csv line 2: the text is empty",
        ),
        ("text\ndog\n", ["--set", "max_new_tokens=5"], "this run has heads"),
        ("text\ndog\n", ["--set", "generate=true"], "this is an encoder"),
        ("text\ndog\n", ["--set", "top_label=5"], 'Did you mean "top_labels"?'),
        ("text\ndog\n", ["--output", "out.xlsx"], "ends in .csv, .tsv or .jsonl"),
        ("text\ndog\n", ["--output", "in.csv"], "exists already"),
    ],
)
def test_bad_input_is_refused_by_name(
    classifier_run, command, tmp_path, monkeypatch, content, arguments, words
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text(content)
    done = command("predict", classifier_run, "in.csv", "--output", "out.csv", *arguments)
    assert (done.status, words in done.err) == (2, True), done.err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("in.csv", content)]


def test_only_whole_checkpoints_of_the_same_file_are_gone_on_from(classifier_run, tmp_path):
    tiny.write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in TEXTS])
    model, source = (
        result_of_run(classifier_run, "cpu"),
        FileSource("in.jsonl", tmp_path / "in.jsonl"),
    )

    def first_row(stop_at=None):
        """Predict, and return the row that it starts from."""
        seen = []

        def on_progress(now):
            seen.extend([now.current_step] * (now.phase == "predicting"))
            return "pause" if stop_at in seen else None

        try:
            run_predictions(model, source, PredictionOptions(), tmp_path, None, on_progress)
        except Stopped:
            assert not (tmp_path / "predictions.jsonl").exists()
        return seen[0]

    assert first_row(stop_at=512) == 0
    tiny.write_jsonl(source.path, [{"text": text} for text in reversed(TEXTS)])
    assert first_row(stop_at=1024) == 0
    (tmp_path / "checkpoints/step-000002/rows.jsonl").write_text("{}\n")
    assert first_row() == 512
    assert [row["length_prediction"] for row in tiny.read_jsonl(tmp_path / "predictions.jsonl")] == [
        each["length"] for each in loraworks.load(classifier_run).predict(TEXTS[::-1])
    ]


@pytest.fixture(scope="module")
def writer(settings, tmp_path_factory):
    """A run that has learnt to answer, from columns that it had to be told."""
    folder = tmp_path_factory.mktemp("writer")
    rows = [
        {"ask": f"{a} {b}", "context": a, "say": f"{b} pier"} for a in tiny.WORDS[:8] for b in ("dog", "tea")
    ]
    job = {
        "ignore_columns": ["context"],
        "dataset_path": tiny.write_jsonl(folder / "a.jsonl", rows),
        "system_prompt": "slow",
        "max_steps": 30,
    }
    loraworks.train(settings | job | {"columns": {"prompt": "ask", "completion": "say"}}, folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def stock_answer(settings, writer):
    tokenizer = AutoTokenizer.from_pretrained(settings["base_model"])
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(settings["base_model"]), writer / "adapter"
    )

    def answer(*turns):
        roles = ("system", "user", "assistant", "user")
        messages = [
            {"role": role, "content": text} for role, text in zip(roles, ("slow", *turns), strict=False)
        ]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=8, eos_token_id=[2, tokenizer.eos_token_id])
        return tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True).strip()

    return answer


def test_text_equals_stock_generation_and_a_long_prompt_is_not_cut(writer, stock_answer, predict, tmp_path):
    asked = ["the long slow dog", "bun tea", "dog " * 9000, "bell dog"]
    file = tiny.write_jsonl(tmp_path / "in.jsonl", [{"ask": text, "completion": "mine"} for text in asked])
    result, output = predict(writer, file, "max_new_tokens=8")
    rows = tiny.read_jsonl(output)
    assert [row["completion_2"] for row in rows] == [stock_answer(t) if len(t) < 99 else None for t in asked]
    assert len({row["completion_2"] for row in rows}) > 2
    assert "in.jsonl line 3: its prompt has" in rows[2]["prediction_error"] == result["errors"][0]
    result, output = predict(writer, file, "max_new_tokens=1", output="short.jsonl")
    assert (result["unfinished"], tiny.read_jsonl(output)[0]["finish_reason"]) == (3, "length")


def test_a_column_that_training_ignored_stays_out_of_the_prompt(writer, predict, tmp_path):
    file = tiny.write_jsonl(tmp_path / "in.jsonl", [{"ask": "bun tea", "context": "bell"}])
    (row,) = tiny.read_jsonl(predict(writer, file, "max_new_tokens=1", "format=chat")[1])
    assert [turn["content"] for turn in row["messages"][:-1]] == ["slow", "bun tea"]


def test_a_stop_does_not_wait_for_the_end_of_an_answer(writer):
    model, passes = loraworks.load(writer)._text_model, []
    model.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))

    def check_stop():
        if len(passes) >= 3:
            raise Stopped("cancel")

    model.stop_ids, model.on_batch = [], check_stop
    with pytest.raises(Stopped):
        model.generate([Prompt([5, 6])], 50)
    assert len(passes) == 3


HISTORY = [*tiny.chat("bun dog", "dog pier")["messages"], {"role": "user", "content": "bell tea"}]


@pytest.mark.parametrize(
    ("row", "options", "output"),
    [
        ({"id": 1, "prompt": "bell tea"}, ["columns.prompt=prompt"], "out.csv"),
        ({"messages": HISTORY}, ["columns.messages=messages"], "out.jsonl"),
        (
            {"messages": [*HISTORY, {"role": "assistant", "content": "old"}]},
            ["columns={}", "format=chat"],
            "out.jsonl",
        ),
    ],
)
def test_generated_text_trains_as_it_is(
    writer, stock_answer, predict, command, tmp_path, row, options, output
):
    file = tiny.write_jsonl(tmp_path / "in.jsonl", [row] * 3)
    done = command("data", predict(writer, file, "max_new_tokens=8", *options, output=output)[1], "--jsonl")
    assert done.status == 0, done.err
    turns = [turn["content"] for turn in row["messages"][:3]] if "messages" in row else [row["prompt"]]
    read = [
        [turn["content"] for turn in record["messages"] if turn["role"] != "system"]
        for record in done.lines()
    ]
    assert read == [[*turns, stock_answer(*turns)]] * 3


def test_heads_on_a_decoder_read_the_last_question(settings, predict, tmp_path):
    rows = [tiny.chat(word, "pier") | {"mood": word} for word in ("dog", "tea") * 6]
    job = {"dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "heads": classifier.HEADS[:1]}
    loraworks.train(settings | job | {"max_steps": 1}, run := tmp_path / "run")
    asked = [HISTORY, [*HISTORY, {"role": "assistant", "content": "pier"}], HISTORY[:2]]
    file = tiny.write_jsonl(tmp_path / "in.jsonl", [{"messages": turns} for turns in asked])
    found = tiny.read_jsonl(predict(run, file, "generate=true", "max_new_tokens=2")[1])
    open_question, answered, earlier = (row["mood_probability"] for row in found)
    assert earlier != open_question == pytest.approx(answered, abs=1e-6)
    assert found[0]["completion"] == found[1]["completion"] is not None


def test_a_token_level_head_gives_a_label_for_each_word(settings, predict, tmp_path):
    rows = [{"text": "dog tea bun", "tags": ["B", "O", "O"]}] * 4
    heads = [{"name": "tags", "kind": "classification", "column": "tags", "level": "token"}]
    job = {"dataset_path": tiny.write_jsonl(tmp_path / "b.jsonl", rows), "heads": heads, "eval_fraction": 0}
    loraworks.train(settings | job | {"max_steps": 8}, run := tmp_path / "tagger")
    file = tiny.write_jsonl(tmp_path / "in.jsonl", [{"tokens": ["dog", "tea"]}])
    (row,) = tiny.read_jsonl(predict(run, file, output="tags.jsonl")[1])
    assert (row["tags_prediction"], len(row["tags_probability"])) == (["B", "O"], 2)
