"""From a file to a conversation, with a real worker."""

import csv
import io
import json
import re
import subprocess
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect

from tests.support import classifier, tiny
from tests.support.browser import MARKUP, PATIENCE, drop, table
from tests.support.service import Service

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("journey"), tmp_path_factory.getbasetemp()) as service:
        yield service


def spreadsheet(head, answer):
    rows = [[f"{MARKUP} {each['messages'][0]['content']}", answer] for each in tiny.conversations(40)]
    return table(head, *rows)


def choose(page, **settings):
    for name, value in settings.items():
        page.get_by_label("Find a setting").fill(name)
        page.get_by_label(name, exact=True).fill(str(value))
        page.keyboard.press("Tab")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def downloaded(page, name):
    with page.expect_download() as download:
        press(page, name)
    return Path(download.value.path()).read_bytes()


def test_from_dropping_a_csv_to_a_live_curve_a_download_and_a_chat(page, service, llama):
    page.goto("/")
    page.get_by_role("link", name="New project").first.click()
    drop(page, "notes.csv", spreadsheet(["question", "answer"], "tea is ready"))
    expect(page.get_by_label("Name", exact=True)).to_have_value("notes")
    page.get_by_label("Name", exact=True).fill(MARKUP)
    page.get_by_label("Base model").fill(llama)
    page.get_by_label("Prompts to try").get_by_role("textbox").fill(MARKUP)
    page.get_by_text("Advanced settings").click()
    choose(page, max_steps=100_000, learning_rate=0.01, eval_steps=10, batch_size=4, micro_batch_tokens=512)
    page.get_by_label("Find a setting").fill("compile")
    page.get_by_label("compile", exact=True).select_option("false")
    sample = page.locator(".sample").first
    expect(sample.locator("mark")).to_have_text("tea is ready<|im_end|>", timeout=PATIENCE)
    expect(sample).to_contain_text(MARKUP)
    press(page, "Check")
    expect(page.get_by_text("It fits.", exact=True)).to_be_visible(timeout=PATIENCE)
    page.get_by_label("Device", exact=True).select_option("24GiB")
    expect(page.get_by_text("It fits.", exact=True)).to_be_hidden()
    press(page, "Start training")

    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    project, badge = page.url.rpartition("/")[2], page.locator(".heading .badge")
    curve = page.locator("[data-line=Training] .line")
    expect(curve).to_have_attribute("d", re.compile("L"), timeout=PATIENCE)
    expect(curve).not_to_have_attribute("d", curve.get_attribute("d"), timeout=PATIENCE)
    expect(page.locator("[data-line=Held-out] .line")).to_be_attached(timeout=PATIENCE)
    expect(page.locator("line.limit")).to_be_attached(timeout=PATIENCE)
    press(page, "Pause")
    expect(badge).to_have_text("Paused", timeout=PATIENCE)
    last = service.progress(project)["current_step"] + 40
    service.http.patch(f"/projects/{project}", json={"max_steps": last}).raise_for_status()
    press(page, "Resume")
    expect(badge).to_have_text("Completed", timeout=PATIENCE)

    output = service.output(project)
    page.get_by_role("group", name="Loss.").press("End")
    expect(page.locator(".tip:visible")).to_contain_text(
        f"Step {last:,}Training{tiny.losses(output)[-1]:.3f}"
    )
    rows = csv.DictReader(io.StringIO(downloaded(page, "CSV").decode()))
    assert [float(row["loss"]) for row in rows] == tiny.losses(output)
    with zipfile.ZipFile(io.BytesIO(downloaded(page, "Download"))) as archive:
        weights = "adapter/adapter_model.safetensors"
        assert archive.read(weights) == (output / weights).read_bytes()

    page.get_by_role("tab", name="Results").click()
    (sample,) = json.loads((output / "report.json").read_text())["samples"]
    expect(page.locator(".exchange p")).to_have_text([MARKUP, sample["before"], sample["after"]])
    page.get_by_role("tab", name="Details").click()
    expect(page.get_by_role("region", name="Attempts").locator(".badge")).to_have_text(
        ["Completed", "Paused"]
    )

    page.get_by_role("tab", name="Files").click()
    press(page, "Merge")
    with page.expect_download(timeout=PATIENCE) as download:
        page.get_by_role("button", name="merged.zip").click(timeout=PATIENCE)
    with zipfile.ZipFile(download.value.path()) as archive:
        assert "merged/config.json" in archive.namelist()

    page.get_by_role("tab", name="Chat").click()
    page.get_by_label("Longest answer").fill("12")
    page.get_by_label("Message").fill("tea?")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Send")).to_be_visible(timeout=PATIENCE)
    asked = {"messages": [{"role": "user", "content": "tea?"}], "temperature": 0, "max_tokens": 12}
    answers = [
        service.http.post(f"{service.url}/v1/chat/completions", json=asked | {"model": model}).json()
        for model in (f"{project}:base", project)
    ]
    base, tuned = (answer["choices"][0]["message"]["content"] for answer in answers)
    assert page.get_by_role("log").locator(".answer > p").all_text_contents() == [base, tuned]
    assert base != tuned


def test_a_classifier_with_a_test_file_is_trained_from_two_spreadsheets(page, service, tmp_path):
    def tickets(rows):
        return table(["ticket", "mood"], *([row["text"], row["mood"]] for row in rows))

    page.goto("/#/new")
    drop(page, "tickets.csv", tickets(classifier.ROWS))
    expect(page.get_by_role("radio", name="Classify")).to_be_checked(timeout=PATIENCE)
    drop(page, "exam.csv", tickets(classifier.HELD_OUT), page.get_by_label("Test file").locator(".drop"))
    page.get_by_label("Or a number of steps").fill("2")
    page.get_by_label("Base model").fill(tiny.save_model(tmp_path / "bert", "bert"))
    page.keyboard.press("Enter")
    counts = Counter(row["mood"] for row in classifier.ROWS).most_common()
    expect(page.get_by_role("region", name="Classes of label").locator("tbody tr")).to_have_text(
        [f"{mood}{count}" for mood, count in counts], timeout=PATIENCE
    )
    expect(page.get_by_text("Trained tokens")).to_be_hidden()
    press(page, "Start training")
    expect(page.locator(".heading .badge")).to_have_text("Completed", timeout=PATIENCE)
    project = page.url.partition("/projects/")[2].partition("/")[0]
    scored = service.http.get(f"/projects/{project}/evaluations/classification/rows").json()["data"]
    assert len(scored) == len(classifier.HELD_OUT)


def test_unclear_columns_lead_to_the_setting_and_the_request_works_from_a_shell(page, service, llama):
    page.refusals = ["status of 422"]
    page.goto("/#/new")
    drop(page, "words.csv", spreadsheet(["english", "french"], "roue"))
    page.get_by_label("Base model").fill(llama)
    page.get_by_label("Name", exact=True).fill(name := 'it\'s $HOME `id` \\ "no": #\u2028é')
    page.get_by_role("button", name="Go to columns.prompt").click(timeout=PATIENCE)
    expect(page.get_by_label("prompt", exact=True)).to_be_focused()
    page.get_by_role("radio", name="Answer like this").check()
    expect(page.locator(".sample mark").first).to_contain_text("roue", timeout=PATIENCE)
    page.get_by_label("Prompts to try").get_by_role("textbox").fill("no")
    for prompt in ("- 1: [a]", "007"):
        page.get_by_label("Prompts to try").get_by_role("button", name="Add").click()
        page.keyboard.type(prompt)
    choose(page, max_steps=1, epsilon="1e-7")

    done = subprocess.run(["bash", "-c", page.locator(".snippet pre").text_content()], capture_output=True)
    made = json.loads(done.stdout)
    page.get_by_role("tab", name="YAML").click()
    written = yaml.safe_load(page.locator(".snippet pre:visible").first.text_content())
    assert (made["status"], made["name"], made["sample_prompts"]) == (
        "queued",
        name,
        ["no", "- 1: [a]", "007"],
    )
    assert (
        service.http.post("/projects", json=written).json().items()
        >= {key: made[key] for key in written}.items()
    )
    service.act(made["id"], "cancel")
