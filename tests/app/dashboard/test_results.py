"""Learning from a trained model and putting it to use, with a real worker."""

import csv
import json
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

import loraworks
from tests.export.gguf import cases
from tests.support import classifier, templates, thinking
from tests.support.browser import MARKUP, PATIENCE, drop, tab, table
from tests.support.runs import trained
from tests.support.service import Service

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    home = tmp_path_factory.mktemp("results")
    with Service(home, tmp_path_factory.getbasetemp(), spare_trainer=False) as service:
        yield service


def downloaded(page, name):
    with page.expect_download(timeout=PATIENCE) as download:
        page.locator(".jobs:visible").get_by_role("button", name=name).click(timeout=PATIENCE)
    return Path(download.value.path())


@pytest.fixture(scope="module")
def moods(service, tmp_path_factory):
    """A classifier of a spreadsheet's user, who named no head and no evaluation."""
    folder = tmp_path_factory.mktemp("moods")
    (folder / "moods.csv").write_bytes(
        table(["text", "label"], *([r["text"], r["mood"]] for r in classifier.ROWS))
    )
    job = classifier.job(folder) | {"dataset_path": str(folder / "moods.csv")}
    return trained(
        service, {k: v for k, v in job.items() if k not in ("heads", "evaluations", "eval_dataset_path")}
    )


def test_an_evaluation_shows_the_wrong_rows_the_classes_and_the_confusions(page, service, moods):
    project, folder = moods
    exam = [(f"{row['text']} {n}", row["mood"] if n % 2 else MARKUP) for n, row in enumerate(classifier.EXAM)]
    page.goto(f"/#/projects/{project}/results")
    drop(page, "my exam.csv", table(["text", "label"], *exam), page.get_by_text("Drop it here"))
    expect(page.get_by_role("region", name="First rows")).to_be_visible(timeout=PATIENCE)
    page.get_by_role("button", name="Evaluate").click()
    page.get_by_role("button", name="Show more").click(timeout=PATIENCE)

    given = [each["label"] for each in loraworks.load(folder).predict([text for text, _ in exam])]
    wrong = [[*row, label] for row, label in zip(exam, given, strict=True) if row[1] != label]
    expect(rows := page.locator(".wrong-rows li")).to_have_count(len(wrong))
    assert sorted(row.locator("p:not(.hint)").all_text_contents() for row in rows.all()) == sorted(wrong)
    weakest = page.get_by_role("region", name="Scores by class").locator("tbody tr").first
    expect(weakest.locator("td")).to_have_text([MARKUP, "0%", "20", "0%", "0%"])
    pairs = [tuple(row[1:]) for row in wrong]
    commonest = max(sorted(pairs), key=pairs.count)
    confusion = page.get_by_role("region", name="Confusions").locator("tbody tr").first
    expect(confusion.locator("td")).to_have_text([*commonest, str(pairs.count(commonest))])
    page.set_viewport_size({"width": 360, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_classifier_is_tried_and_labels_a_file_whose_column_has_another_name(page, service, moods):
    (project, folder), texts = moods, ["dog dog", "tea tea", "bell bell"]
    expected = [each["label"] for each in loraworks.load(folder).predict(texts, probabilities=True)]
    page.goto(f"/#/projects/{project}/chat")
    page.get_by_role("link", name="Go to Predict").click()
    for text, each in zip(texts, expected, strict=True):
        page.get_by_label("Text", exact=True).fill(text)
        page.keyboard.press("Enter")
        expect(page.locator(".likeliest .clipped")).to_have_text(
            list(each["probabilities"]), timeout=PATIENCE
        )
        expect(page.locator(".predicted")).to_have_text(each["label"])

    page.get_by_role("button", name="Predict on every row").click()
    expect(page.get_by_role("alert")).to_have_text("Choose a file first.")
    drop(page, "new.csv", table(["n", "2023"], *enumerate(texts)), page.get_by_text("Drop it here"))
    page.get_by_label("Text column").select_option("2023", timeout=PATIENCE)
    page.get_by_role("button", name="Predict on every row").click()
    rows = csv.DictReader(downloaded(page, "predictions.csv").read_text().splitlines())
    assert [row["label_prediction"] for row in rows] == [each["label"] for each in expected]


def test_chat_offers_the_training_datas_tools_and_the_user_plays_them(page, service, tmp_path):
    seats = {"type": "object", "properties": {"seats": {"type": "integer"}}}
    tools = [{"type": "function", "function": {"name": "book", "description": MARKUP, "parameters": seats}}]
    call = {
        "id": "c",
        "type": "function",
        "function": {"name": "book", "arguments": json.dumps({"seats": 2})},
    }
    turns = [
        {"role": "system", "content": "Sell."},
        {"role": "user", "content": "Book."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "booked"},
        {"role": "assistant", "content": "Done."},
    ]
    job = thinking.job(tmp_path, "olmo3_instruct", [{"messages": turns, "tools": tools}])
    project, _ = trained(service, job | {"chat_template": templates.CHATML})
    page.goto(f"/#/projects/{project}/chat")
    expect(page.get_by_role("checkbox", name=MARKUP)).to_be_checked()
    page.get_by_label("Longest answer").fill("100")
    page.get_by_label("Message").fill("Book.")
    page.keyboard.press("Enter")
    expect(page.locator(".tuned .call")).to_have_text("book(seats: 2)", timeout=PATIENCE)
    expect(send := page.get_by_role("button", name="Send")).to_be_visible(timeout=PATIENCE)
    page.get_by_label("What book returns").fill("booked")
    page.keyboard.press("Enter")
    expect(page.locator(".tuned > p").last).to_have_text("Done.", timeout=PATIENCE)

    page.get_by_role("checkbox", name="book").uncheck()
    page.get_by_role("button", name="Describe a tool").click()
    page.keyboard.type("wait")
    page.get_by_role("button", name="Add an argument").click()
    page.keyboard.type("minutes")
    page.get_by_label("Type").select_option("Whole number")
    page.get_by_role("button", name="Add the tool").click()
    page.get_by_label("Message").fill("Wait.")
    page.get_by_label("Longest answer").fill("1")
    with page.expect_response("**/v1/chat/completions") as answered:
        send.click()
    minutes = {"type": "object", "properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]}
    asked = answered.value.request.post_data_json
    assert answered.value.ok
    assert asked["tools"] == [{"type": "function", "function": {"name": "wait", "parameters": minutes}}]
    assert [turn["role"] for turn in asked["messages"]] == [turn["role"] for turn in turns] + ["user"]


@pytest.fixture(scope="module")
def talker(service, settings, tmp_path_factory):
    """A chat model that was trained with no grader, on columns that it had to be told."""
    folder = tmp_path_factory.mktemp("talker")
    (folder / "talk.csv").write_bytes(table(["asked", "said"], *([f"tea {n}", "yes"] for n in range(12))))
    changes = {
        "base_model": cases.save_base(cases.CASES["qwen3"], folder / "base"),
        "dataset_path": str(folder / "talk.csv"),
        "columns": {"prompt": "asked", "completion": "said"},
    }
    return trained(service, settings | changes | {"max_steps": 2, "fast_path": False})[0]


def test_a_file_is_evaluated_with_a_new_grader_or_with_one_renamed_column(page, service, talker):
    page.goto(f"/#/projects/{talker}/results")
    drop(
        page, "exam.csv", table(["query", "said"], ["tea", "no such words"]), page.get_by_text("Drop it here")
    )
    page.get_by_label("Prompt column").select_option("query", timeout=PATIENCE)
    page.route("**/evaluations", lambda route: route.fulfill(json={}), times=1)  # which saves a job
    with page.expect_request("**/evaluations") as asked:
        page.get_by_role("button", name="Evaluate").click()
    assert asked.value.post_data_json["evaluations"][0]["columns"] == {
        "prompt": "query",
        "completion": "said",
    }

    page.get_by_label("What to measure").select_option("The reward from a grader")
    page.get_by_label("Grader", exact=True).select_option("string_check")
    page.get_by_label("operation").select_option("ne")
    page.get_by_label("Insert into reference").select_option("said")
    page.get_by_role("button", name="Evaluate").click()
    expect(tab(page, "Jobs").locator("li").first).to_contain_text("exam: reward 1", timeout=PATIENCE)


def test_a_files_only_text_stands_in_for_the_column_that_training_named(page, talker):
    page.goto(f"/#/projects/{talker}/predict")
    drop(page, "new.csv", table(["n", "query"], [7, "tea"]), page.get_by_text("Drop it here"))
    expect(page.get_by_label("Prompt column")).to_have_value("query", timeout=PATIENCE)


def test_a_model_is_exported_as_gguf(page, talker):
    page.goto(f"/#/projects/{talker}/files")
    page.get_by_label("Quantisation").select_option("q4_0")
    page.get_by_role("button", name="Export").click()
    with zipfile.ZipFile(downloaded(page, "gguf.zip")) as archive:
        assert archive.read("gguf/model.gguf")[:4] == b"GGUF"
    expect(tab(page, "Jobs").locator("li").first).to_contain_text("q4_0")
