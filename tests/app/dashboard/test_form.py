"""The form that writes a spec, on a service with no worker."""

import json
import shlex
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from playwright.sync_api import expect

from app.store import workers
from tests.support import tiny, tiny_diffusion
from tests.support.browser import MARKUP, drop
from tests.support.service import Service
from tests.support.store import Store, complete, offer

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("no_data_reports")]

QUESTIONS = b"question,answer\nIs the tea ready?,It is.\nWhere is the dog?,In the garden.\n"
TICKETS = b"ticket,topic\n" + b"".join(b"the bell rang %d times,%d\n" % (n, n % 3) for n in range(30))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("form"), tmp_path_factory.getbasetemp(), "--no-worker") as service:
        yield service


def upload(service, name, content):
    return service.http.post("/datasets", files={"file": (name, content)}).json()["id"]


def start_with(page, name, content):
    page.goto("/#/new")
    drop(page, name, content)
    expect(page.get_by_role("region", name="First rows")).to_be_visible()


def find(page, name):
    """The field of an advanced setting."""
    if not page.get_by_label("Find a setting").is_visible():
        page.get_by_text("Advanced settings").click()
    page.get_by_label("Find a setting").fill(name)
    return page.locator(f'.results > [data-setting="{name}"]')


def written(page):
    page.get_by_role("tab", name="YAML").click()
    return yaml.safe_load(page.locator(".snippet pre:visible").first.text_content())


def saved(page, service):
    page.get_by_role("heading", level=1).click()  # which ends any typing
    page.get_by_role("button", name="Save for later").click()
    expect(page.locator(".heading .badge")).to_have_text("Not started")
    return service.http.get(page.url.partition("#")[2]).json()


def part_of(project, names):
    return {name: project[name] for name in names}


def set_in(group):
    return {name: value for name, value in (group or {}).items() if value is not None}


def goals(page):
    return page.get_by_role("radiogroup", name="Goal").locator("b")


@pytest.mark.parametrize(
    ("name", "content", "goal", "roles"),
    [
        ("qa.csv", QUESTIONS, "Answer like this", ["questionPrompt", "answerAnswer"]),
        ("tickets.csv", TICKETS, "Classify", ["ticketText", "topicLabel"]),
        (
            "pairs.jsonl",
            b'{"prompt": "Tea?", "chosen": "Yes, please.", "rejected": "No."}',
            "Prefer",
            ["promptPrompt", "chosenBetter answer", "rejectedWorse answer"],
        ),
        ("story.txt", b"The bell rang.\nThe dog woke.", "Continue text", ["textText"]),
    ],
    ids=["answer", "classify", "prefer", "continue"],
)
def test_a_dropped_file_gets_its_goal_and_a_model_that_suits_it(page, service, name, content, goal, roles):
    start_with(page, name, content)
    expect(page.get_by_role("radio", name=goal)).to_be_checked()
    expect(page.get_by_role("region", name="First rows").locator("th")).to_have_text(roles)
    page.get_by_role("radiogroup", name="Suggested models").get_by_role("radio").first.check()
    project = saved(page, service)
    assert project["base_model"].endswith(
        {"Classify": "all-MiniLM-L6-v2", "Continue text": "135M"}.get(goal, "135M-Instruct")
    )
    assert [head["column"] for head in project["heads"]] == ["topic"] * (goal == "Classify")


def test_columns_are_guessed_by_their_names_and_lengths_before_their_order(page):
    start_with(page, "ab.csv", b"Q,Worse one,Better one\nTea?,No.,Yes and with milk.\n")
    page.get_by_role("radio", name="Prefer").check()
    assert written(page)["columns"] == {"prompt": "Q", "chosen": "Better one", "rejected": "Worse one"}
    page.get_by_role("radio", name="Continue text").check()
    assert written(page)["columns"] == {"text": "Better one"}


def test_pictures_with_a_table_beside_them_can_be_drawn(page, tmp_path):
    tiny_diffusion.album(tmp_path / "album", [(32, 32)] * 3, captions=False)
    (tmp_path / "album/captions.csv").write_text("Photo,Shows\n00.png,a red circle\n")
    content = Path(tiny_diffusion.zipped(tmp_path / "album", tmp_path / "toy.zip")).read_bytes()
    start_with(page, "toy.zip", content)
    expect(goals(page).last).to_have_text("Draw")


def test_pictures_get_only_the_goal_to_draw_and_a_place_for_class_pictures(page, service, tmp_path):
    tiny_diffusion.album(tmp_path / "album", [(32, 32)] * 3, captions=False)
    content = Path(tiny_diffusion.zipped(tmp_path / "album", tmp_path / "toy.zip")).read_bytes()
    start_with(page, "toy.zip", content)
    expect(goals(page)).to_have_text(["Draw"])
    page.get_by_label("What the pictures show").fill("a photo of sks toy")
    page.get_by_label("What the class pictures show").fill("a photo of a toy")
    drop(page, "toys.zip", content, page.get_by_role("group", name="Class pictures").locator(".drop"))
    page.get_by_role("radio", name="stable-diffusion-v1").check()
    expect(page.get_by_role("group", name="Class pictures")).to_contain_text("uploaded just now")
    project = saved(page, service)
    names = [
        service.http.get(f"/datasets/{project[n]}").json()["filename"]
        for n in ("dataset_id", "class_dataset_id")
    ]
    assert (names, project["instance_prompt"]) == (["toy.zip", "toys.zip"], "a photo of sks toy")


def test_columns_are_chosen_by_name_or_by_position_and_stay_text(page, service, llama):
    start_with(page, "years.csv", f"2022,2023,{MARKUP}\nold words,new words,{MARKUP}\n".encode())
    expect(page.get_by_role("cell")).to_have_text(["old words", "new words", MARKUP])
    page.get_by_role("radio", name="Answer like this").check()
    page.get_by_label("Prompt", exact=True).select_option("2023")
    page.get_by_label("Answer", exact=True).select_option(MARKUP)
    assert written(page)["columns"] == {"prompt": "2023", "completion": MARKUP}
    assert page.locator("main img, main script").count() == 0

    page.get_by_label("Prompt", exact=True).select_option("Type a name, a path or a template")
    page.keyboard.press("Control+a")
    page.keyboard.type("2022")
    assert written(page)["columns"]["prompt"] == "2022"

    page.get_by_label("The first row is data").check()
    page.get_by_role("combobox", name="Answer", exact=True).select_option("Column 3")
    page.get_by_label("Base model").fill(llama)
    assert set_in(saved(page, service)["columns"]) == {"prompt": 1, "completion": 3}


def test_another_goal_takes_away_what_the_last_one_set(page):
    start_with(page, "tickets.csv", TICKETS)
    page.get_by_role("radio", name="all-MiniLM-L6-v2").check()
    page.get_by_role("radio", name="Continue text").check()
    assert written(page).keys() == {"name", "dataset_id", "columns"}


def test_a_second_head_is_added_with_its_own_column(page, service, llama):
    start_with(page, "tickets.csv", b"ticket,topic,hours\n" + b"the bell,a,1.5\nthe rope,b,2\n" * 15)
    page.get_by_role("radio", name="Classify").check()
    find(page, "heads").get_by_role("button", name="Add to heads").click()
    (head := page.get_by_role("group", name="heads 2")).get_by_label("name", exact=True).fill("effort")
    head.get_by_label("kind").select_option("regression")
    head.get_by_label("column", exact=True).select_option("hours")
    page.get_by_label("Base model").fill(llama)
    heads = [(each["kind"], each["column"]) for each in saved(page, service)["heads"]]
    assert heads[1:] == [("regression", "hours")]


def test_thumbs_are_suggested_and_only_the_good_answers_are_imitated(page):
    start_with(page, "log.csv", b"prompt,response,thumbs_up\nTea?,Yes.,true\nCake?,What?,false\n")
    expect(page.get_by_role("radio", name="Learn from thumbs")).to_be_checked()
    roles = page.get_by_role("region", name="First rows").locator("th")
    expect(roles).to_have_text(["promptPrompt", "responseAnswer", "thumbs_upThumb"])
    page.get_by_role("radio", name="Answer like this").check()
    assert (written(page)["columns"], written(page).get("objective")) == ({"train_if": "thumbs_up"}, None)


def test_a_grader_or_a_teacher_stays_with_a_new_file_and_goes_with_its_goal(page):
    start_with(page, "sums.csv", b"question,total\nTwo and two?,4\nSix and one?,7\n")
    page.get_by_role("radio", name="Learn from a checker").check()
    assert written(page)["grader"] == {"type": "number", "reference": "{{item.total}}"}
    page.get_by_label("Grader", exact=True).select_option("json_schema")
    page.get_by_label("schema", exact=True).first.fill('{"required": ["total"]}')
    page.get_by_label("Longest answer").fill("9")
    drop(page, "more.csv", QUESTIONS.replace(b"question", b"query"), page.locator(".training-file .chosen"))
    expect(page.get_by_role("columnheader", name="query")).to_have_text("queryPrompt")
    assert written(page)["grader"] == {"type": "json_schema", "schema": {"required": ["total"]}}

    page.get_by_role("radio", name="Learn from a teacher").check()
    page.get_by_role("radio", name="SmolLM2-135M-Instruct").check()
    page.get_by_role("radiogroup", name="Suggested teachers").get_by_role("radio").check()
    assert written(page)["teacher_model"] == "HuggingFaceTB/SmolLM2-360M-Instruct"
    page.get_by_role("radio", name="Answer like this").check()
    assert written(page).keys() == {"name", "dataset_id", "base_model"}


def test_a_clones_grader_is_tried_on_typed_columns_and_a_tool_call(page, service, llama, tmp_path_factory):
    row = {"prompt": "Book two seats.", "calls": [{"name": "book", "arguments": {"seats": 2}}]}
    path = tiny.write_jsonl(tmp_path_factory.mktemp("calls") / "calls.jsonl", [row])
    grader = {"type": "tool_call", "reference": "{{item.calls}}"}
    original = service.create({"base_model": llama, "dataset_path": path, "grader": grader})
    page.goto(f"/#/projects/{original}/clone")
    expect(page.get_by_role("radio", name="Learn from a checker")).to_be_checked()
    page.get_by_label("The row's calls").fill(json.dumps(row["calls"]))
    page.get_by_label("The tool that it calls").fill("book")
    for seats, reward in ((2, 1), (3, 0)):
        page.get_by_label("The call's arguments").fill(json.dumps({"seats": seats}))
        page.get_by_role("button", name="Grade", exact=True).click()
        expect(page.locator(".grade")).to_have_text(f"Reward {reward}")


def test_only_models_that_fit_the_pool_are_suggested(page, service):
    suggested = page.get_by_role("radiogroup", name="Suggested models").locator("b")
    with Store(service.home, None) as store:
        for gibs, largest in (([], "SmolLM2-360M"), ([8], "Qwen2.5-1.5B"), ([24], "Qwen2.5-7B")):
            store.do(workers.register, "w", offer(*gibs).devices, 60)
            page.goto(f"/#/new?{gibs}")
            expect(
                page.get_by_text(f"a {'GPU' if gibs else 'CPU'} with {max([8, *gibs])} GiB")
            ).to_be_visible()
            named = [name for name in suggested.all_text_contents() if name.endswith("Instruct")]
            assert named[-1] == f"{largest}-Instruct"
        store.do(workers.unregister, "w")


def test_a_file_goes_only_to_the_field_that_it_is_dropped_on(page, service, llama):
    earlier = upload(service, "more.csv", QUESTIONS + b"Who rang?,The postman.\n")
    start_with(page, "train.csv", QUESTIONS)
    drop(page, "stray.csv", QUESTIONS, page.get_by_role("heading", name="New project"))
    expect(page.get_by_text("Drop the file on the field that it is for.")).to_be_visible()
    drop(page, "held.csv", QUESTIONS, (held := find(page, "eval_dataset_id")).locator(".drop"))
    expect(held.locator("b")).to_have_text("held.csv")

    (evaluations := find(page, "evaluations")).get_by_role("button", name="Add").click()
    evaluations.get_by_label("kind").select_option("exact_match")
    evaluations.get_by_label("max_new_tokens").fill("9")
    evaluations.get_by_label("kind").select_option("perplexity")
    drop(page, "exam.csv", QUESTIONS, evaluations.locator(".drop"))
    expect(evaluations.locator("b")).to_have_text("exam.csv")

    page.get_by_role("button", name="Mix with another file").click()
    page.get_by_role("group", name="datasets 2").get_by_label("earlier upload").select_option(earlier)
    page.get_by_label("Base model").fill(llama)
    project = saved(page, service)
    (evaluation,) = project["evaluations"]
    ids = [*(each["id"] for each in project["datasets"]), project["eval_dataset_id"], evaluation["id"]]
    names = [service.http.get(f"/datasets/{each}").json()["filename"] for each in ids]
    assert (names, evaluation["kind"]) == (["train.csv", "more.csv", "held.csv", "exam.csv"], "perplexity")


def test_what_is_typed_is_read_as_it_was_meant(page, service, settings):
    prompts = ["Two lines:\n  and the second", "One line"]
    original = service.create(settings | {"sample_prompts": prompts, "new_tokens": ["\n\n"]})
    page.goto(f"/#/projects/{original}/clone")
    page.get_by_label("sample_prompts 2", exact=True).first.fill("Another line")
    page.get_by_label("Base model").fill(f" {settings['base_model']} ")
    find(page, "target_modules").locator("textarea").fill("[q_proj, v_proj]")
    find(page, "modules_to_save").locator("textarea").fill("[norm]")
    find(page, "new_tokens").locator("textarea").press("Control+End")
    page.keyboard.type("\n[SEP]")
    find(page, "rank_pattern").get_by_role("button", name="Add").click()
    page.keyboard.type("layers.0.*")
    page.get_by_role("textbox", name="rank_pattern 1", exact=True).fill("2")
    find(page, "betas").get_by_label("betas 2").fill("0.95")
    find(page, "report_to").get_by_label("tensorboard").check()
    (stopping := find(page, "early_stopping")).locator("summary").click()
    stopping.get_by_label("Turn it on").check()
    wanted = {
        "base_model": settings["base_model"],
        "sample_prompts": [prompts[0], "Another line"],
        "target_modules": ["q_proj", "v_proj"],
        "modules_to_save": ["norm"],
        "new_tokens": ["\n\n", "[SEP]"],
        "rank_pattern": {"layers.0.*": 2},
        "betas": [0.9, 0.95],
        "report_to": ["tensorboard"],
        "early_stopping": {"patience": 3, "min_delta": 0},
    }
    assert part_of(saved(page, service), wanted) == wanted


def test_a_setting_that_the_dashboard_has_never_seen_gets_controls(page, service):
    def group(kind, **members):
        return {"type": "object", "properties": {"type": {"const": kind}} | members, "required": ["type"]}

    api, rule = service.http.get(f"{service.url}/openapi.json").json(), {"$ref": "#/components/schemas/Rule"}
    length = group("length", most={"type": "integer"}, column={"type": "string", "x-refers-to": "column"})
    every = group("every", rules={"type": "object", "additionalProperties": rule})
    api["components"]["schemas"]["Rule"] = {"oneOf": [length, every]}
    body = api["paths"]["/api/v1/projects"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    spec = api["components"]["schemas"][body["$ref"].rpartition("/")[2]]
    spec["properties"]["rule"] = {"anyOf": [rule, {"type": "null"}]}
    page.route("**/openapi.json", lambda route: route.fulfill(json=api))

    start_with(page, "qa.csv", QUESTIONS)
    (field := find(page, "rule")).get_by_label("rule", exact=True).select_option("every")
    field.get_by_role("button", name="Add to rules").click()
    page.keyboard.type("short")
    field.get_by_role("combobox", name="rules 1").select_option("length")
    field.get_by_label("most").fill("12")
    field.get_by_label("column", exact=True).select_option("answer")
    expected = {"type": "every", "rules": {"short": {"type": "length", "most": 12, "column": "answer"}}}
    assert written(page)["rule"] == expected
    page.reload()
    expect(find(page, "rule").get_by_label("most")).to_have_value("12")


def test_a_search_finds_what_is_meant(page):
    page.goto("/#/new")
    page.get_by_text("Advanced settings").click()
    for words, meant in {
        "label": "heads",
        "accuracy": "evaluations",
        "validation": "eval_dataset_id",
    }.items():
        page.get_by_label("Find a setting").fill(words)
        found = [each.get_attribute("data-setting") for each in page.locator(".results > *").all()]
        assert meant in found[:2], found


def test_a_refusal_leads_to_its_setting_inside_a_folded_group(page, service, settings):
    page.refusals = ["status of 422"]
    page.goto(f"/#/projects/{service.create(settings)}/clone")
    (rules := find(page, "filter")).locator("summary").click()
    rules.get_by_label("min_chars").fill("many")
    find(page, "rank")
    page.get_by_role("button", name="Save for later").click()
    page.get_by_role("button", name="Go to filter.min_chars").click()
    expect(page.get_by_label("min_chars")).to_be_focused()


def test_a_draft_outlasts_leaving_and_reloading_until_it_is_sent_or_dropped(page, service, llama):
    start_with(page, "tickets.csv", TICKETS)
    page.get_by_role("radio", name="Continue text").check()
    page.get_by_role("link", name="Usage").click()
    page.go_back()
    page.get_by_label("Base model").press_sequentially(llama[-4:])  # and never left
    page.reload()
    expect(page.get_by_label("Base model")).to_have_value(llama[-4:])
    expect(page.get_by_role("radio", name="Continue text")).to_be_checked()
    page.get_by_role("link", name="Start over").click()
    drop(page, "qa.csv", QUESTIONS)
    expect(page.get_by_role("radio", name="Answer like this")).to_be_checked()
    page.get_by_label("Base model").fill(llama)
    saved(page, service)
    page.goto("/#/new")
    expect(page.get_by_label("Base model")).to_have_value("")


def test_the_first_click_after_typing_is_not_lost(page, service, llama):
    start_with(page, "qa.csv", QUESTIONS)
    page.get_by_label("Base model").fill(llama)
    # The press ends the typing, which makes the report above the button shorter.
    page.get_by_role("button", name="Check").click(delay=100, force=True)
    expect(waiting := page.get_by_text("No worker is running. Start")).to_be_visible()
    page.get_by_label("Device", exact=True).select_option("24GiB")
    expect(page.get_by_text("The device has changed. Check again.")).to_be_visible()
    expect(waiting).to_be_hidden()


def test_a_link_opens_a_clone_with_changes_and_epochs_replace_its_steps(page, service, settings):
    changes = {"learning_rate": 0.001, "rank": None}
    page.goto(f"/#/new?{urlencode({'clone': service.create(settings), 'set': json.dumps(changes)})}")
    expect(page.locator(".notice.info")).to_have_text(
        "rank is 16 instead of 4. learning_rate is 0.001 instead of 0.01."
    )
    expect(steps := page.get_by_label("Or a number of steps")).to_have_value("8")
    page.get_by_label("Epochs", exact=True).fill("2")
    page.keyboard.press("Enter")
    expect(steps).to_have_value("")
    wanted = {"learning_rate": 0.001, "rank": 16, "num_epochs": 2, "max_steps": None, "batch_size": 8}
    assert part_of(saved(page, service), wanted) == wanted


def test_back_and_old_links_do_not_reopen_edit_on_a_completed_project(page, service, settings):
    page.goto(f"/#/projects/{(project := service.create(settings))}")
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Name", exact=True).fill("renamed")
    assert saved(page, service)["name"] == "renamed"
    complete(service, project)
    page.go_back()
    assert "edit" not in page.url
    page.goto(f"/#/projects/{project}/edit")
    expect(page.get_by_text("This project cannot be edited now")).to_be_visible()


def test_a_completed_project_and_an_earlier_upload_are_chosen_without_their_ids(page, service, settings):
    first = complete(service, service.create(settings | {"name": "the first run"}))
    page.goto(f"/#/new?dataset={(earlier := upload(service, 'later.csv', QUESTIONS))}")
    expect(page.get_by_role("radio", name="Answer like this")).to_be_checked()
    page.get_by_label("Continue from").select_option(index=1)
    expect(page.get_by_label("Continue from").locator(":checked")).to_contain_text("the first run")
    wanted = {
        "initial_project": first,
        "base_model": settings["base_model"],
        "dataset_id": earlier,
        "name": "later",
    }
    assert part_of(saved(page, service), wanted) == wanted


def test_a_clone_whose_upload_is_gone_asks_for_another(page, service, llama):
    page.refusals = ["status of 404"]
    gone = upload(service, "gone.csv", QUESTIONS)
    original = complete(service, service.create({"base_model": llama, "dataset_id": gone}))
    service.http.delete(f"/datasets/{gone}").raise_for_status()
    page.goto(f"/#/projects/{original}/clone")
    expect(page.get_by_text("This file has been deleted.")).to_be_visible()
    assert gone not in page.locator("main").inner_text()
    expect(page.get_by_role("button", name="Start training")).to_be_disabled()
    drop(page, "again.csv", QUESTIONS)
    expect(page.get_by_role("region", name="First rows")).to_be_visible()
    assert saved(page, service)["dataset_id"] != gone


def test_the_submit_hint_works_as_it_is_written(page, service, llama, command, tmp_path, monkeypatch):
    start_with(page, "qa.csv", QUESTIONS)
    page.get_by_label("Base model").fill(llama)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(written(page)))
    monkeypatch.chdir(tmp_path)
    _, *arguments = shlex.split(page.locator(".snippet pre:visible").last.text_content())
    assert service.act(command(*arguments, "--no-wait").out.strip(), "cancel")["name"] == "qa"


def test_a_filled_form_is_no_wider_than_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 640})
    start_with(page, f"{'n' * 200}.csv", TICKETS.replace(b"topic", b"t" * 200).replace(b"bell", b"b" * 200))
    page.get_by_role("button", name="Mix with another file").click()
    expect(find(page, "heads").get_by_label("kind")).to_have_value("classification")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
