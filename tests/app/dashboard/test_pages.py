"""Each page, on a service with keys and no worker."""

import io
import json
import re
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect
from sqlalchemy import update

from app.store import jobs, workers
from app.store.tables import WorkerRow
from loraworks.errors import DataError, HubUnavailableError
from tests.support.browser import MARKUP, PATIENCE, drop, tab
from tests.support.runs import line
from tests.support.store import complete, offer

pytestmark = pytest.mark.browser


def test_markup_stays_text_wherever_it_is_shown(page, service, visit, start):
    run, other = start(name=MARKUP, system_prompt=MARKUP), start()
    run.steps([line(31, **{MARKUP: 1.0})])
    run.write("train.log", f"2026-01-01 10:00:00,000 INFO {MARKUP}\n{MARKUP}\n")
    run.write(name := MARKUP.replace("/", ""), "x")
    run.do(jobs.fail, DataError(MARKUP))
    other.do(jobs.complete)
    visit("/")
    expect(page.get_by_text(MARKUP, exact=True)).to_have_count(2)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)
    assert page.title() == f"{MARKUP} · loraworks"
    expect(tab(page, "Log").locator(".log div")).to_have_text([f"10:00:00 {MARKUP}", MARKUP])
    expect(tab(page, "Details").get_by_text(MARKUP, exact=True)).to_be_visible()
    expect(tab(page, "Files").get_by_text(name, exact=True)).to_be_visible()
    assert page.locator("main img, main script").count() == 0
    visit(f"/compare?ids={run.id},{other.id}")
    expect(page.get_by_role("cell", name=MARKUP, exact=True)).to_have_count(2)
    assert page.locator("main img, main script").count() == 0

    # No tiny model can be made to write this, so the answer is put in the service's place.
    pieces = [{"reasoning_content": MARKUP}, {"content": MARKUP[:9]}, {"content": MARKUP[9:]}, {}]
    choices = [{"delta": piece, "finish_reason": None if piece else "stop"} for piece in pieces]
    body = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    page.route("**/v1/chat/completions", lambda route: route.fulfill(body=body))
    visit(f"/projects/{other.id}/chat")
    page.get_by_label("Message").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.locator(".exchange p")).to_have_text([MARKUP] * 5)
    expect(page.locator(".exchange .reasoning p")).to_have_count(2)
    assert page.locator("main img, main script").count() == 0


def test_the_browser_refuses_markup_and_inline_scripts(page, visit):
    page.refusals = ["Trusted"]
    visit("/")
    for code in ("document.body.innerHTML = '<b>'", "document.createElement('script').text = '1'"):
        assert "Trusted" in page.evaluate(
            f"() => {{ try {{ {code} }} catch (error) {{ return error.message }} }}"
        )


def test_a_key_is_asked_for_and_shows_only_its_own(page, service, visit, start):
    page.refusals = ["status of 401", "status of 403", "status of 404"]
    run = start(name="a secret plan")
    run.write("train.log", "a line\n")
    stranger = service.client(service.key).post("/keys", json={"name": "stranger"}).json()
    visit(f"/projects/{run.id}/log")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download").click()
    assert Path(download.value.path()).read_text() == "a line\n"
    page.get_by_role("button", name="Sign out").click()
    for key, answer in (("lw-wrong", "unknown or revoked"), (stranger["key"], "There is nothing here")):
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(f"{key}\n")
        expect(page.get_by_text(answer)).to_be_visible()
    assert page.evaluate("localStorage.length") == 0
    page.get_by_role("link", name="Workers").click()
    expect(page.get_by_text("Only admins see the workers")).to_be_visible()
    page.get_by_role("link", name="Projects").click()
    expect(page.get_by_text("Train your first model")).to_be_visible()
    service.client(service.key).delete(f"/keys/{stranger['id']}")
    expect(page.get_by_text("Your key no longer works")).to_be_visible(timeout=PATIENCE)


def test_the_list_is_filtered_paged_and_kept_up_to_date(page, service, settings, visit):
    made = [service.create(settings | {"name": f"run {number}"}) for number in range(22)]
    names = page.locator(".name a")
    visit("/")
    expect(names).to_have_count(20)
    page.get_by_role("button", name="Older").click()
    expect(names).to_have_text(["run 1", "run 0"])
    page.reload()
    page.get_by_role("button", name="Newer").click()
    expect(names).to_have_count(20)
    page.get_by_role("searchbox").fill("RUN 2")
    expect(names).to_have_text(["run 21", "run 20", "run 2"])
    page.get_by_role("radio", name="Queued").check()
    expect(page.get_by_text("No project matches")).to_be_visible()
    service.act(made[2], "start")
    expect(page.get_by_role("row", name="run 2")).to_contain_text("Next in the queue", timeout=PATIENCE)
    service.act(made[2], "cancel")


def test_runs_are_compared_by_keyboard_alone(page, visit, start):
    start(name="small", rank=2), start(steps=40, name="large", rank=8)
    visit("/")
    page.get_by_role("searchbox").focus()
    for key in ("Tab", "Space", "Tab", "Tab", "Space", *["Shift+Tab"] * 6, "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("region", name="Settings that differ").locator("td")).to_have_text(
        ["rank", "8", "2"]
    )
    page.get_by_label("Metric").focus()
    for key in ("ArrowDown", "Tab", "Home"):
        page.keyboard.press(key)
    expect(page.locator(".tip")).to_have_text("Step 1large1e-4small1e-4")


@pytest.mark.usefixtures("no_data_reports")
def test_a_project_is_cloned_changed_cancelled_and_deleted(page, service, visit, start):
    run = start(name="first", columns={"messages": "messages"})
    visit(f"/projects/{run.id}")
    page.get_by_role("link", name="Clone", exact=True).click()
    page.get_by_text("Advanced settings").click()
    page.get_by_label("Find a setting").fill("rank")
    (rank := page.get_by_label("rank", exact=True)).fill("")
    page.get_by_role("button", name="Save for later").click()
    page.get_by_role("link", name="Edit").click()
    page.get_by_label("Epochs", exact=True).fill("5")
    expect(rank).to_have_value("")
    page.get_by_role("button", name="Start training").click()
    expect(badge := page.locator(".heading .badge")).to_have_text("Queued")
    clone, first = service.http.get("/projects").json()["data"]
    changed = {name: clone[name] for name in run.spec if clone[name] != first[name]}
    assert changed == {"name": "first (copy)", "rank": 16, "num_epochs": 5, "max_steps": None}
    for name, then in (("Cancel", "Cancelled"), ("Start again", "Queued"), ("Cancel", "Cancelled")):
        page.get_by_role("button", name=name, exact=True).click()
        if name == "Cancel":
            page.get_by_role("button", name="Cancel the project").click()
        expect(badge).to_have_text(then)
    page.get_by_role("button", name="Delete").click()
    page.get_by_role("button", name="Delete the project").click()
    expect(page.locator(".name a")).to_have_text(["first"])


def test_a_page_goes_on_after_the_service_has_been_away(page, service, visit, start):
    page.refusals = ["net::ERR_"]
    run = start()
    run.write("train.log", "one\n")
    visit(f"/projects/{run.id}/log")
    expect(lines := page.locator(".log div")).to_have_text(["one"])
    service.__exit__()
    expect(away := page.get_by_text("Not up to date")).to_be_visible(timeout=PATIENCE)
    run.write("train.log", "two\n")
    with page.expect_request(lambda request: "last-event-id" in request.headers):
        service.start()
    expect(lines).to_have_text(["one", "two"], timeout=PATIENCE)
    expect(away).to_be_hidden()


def test_a_long_runs_curve_stays_thin_as_it_grows(page, visit, start):
    run = start(steps=5000)
    visit(f"/projects/{run.id}")
    for first in range(5001, 7000, 250):
        expect(page.get_by_text(f"{first - 1:,} steps")).to_be_visible()
        run.steps([line(step) for step in range(first, first + 250)])
    expect(page.locator("[data-line=Training] .raw")).to_have_attribute(
        "d", re.compile("^([^L]+L){500,1500}[^L]+$")
    )


def test_held_out_loss_says_when_it_was_measured(page, visit, start):
    run = start()
    run.do(jobs.heartbeat, 3600, progress={"phase": "training", "current_step": 30, "eval_loss": 4.5})
    visit(f"/projects/{run.id}")
    expect(page.get_by_text("4.500 before training", exact=True)).to_be_visible()
    run.steps([line(31, eval_loss=2.5), line(32)])
    run.do(jobs.heartbeat, 3600, progress={"phase": "training", "current_step": 32, "eval_loss": 2.5})
    expect(page.get_by_text("at step 31", exact=True)).to_be_visible(timeout=PATIENCE)


def test_sample_pictures_appear_as_they_are_drawn(page, visit, start):
    run, samples = start(), []
    visit(f"/projects/{run.id}/results")
    for step in (0, 30):
        Image.new("RGB", (40 + step, 40), "teal").save(picture := io.BytesIO(), "PNG")
        run.write(path := f"samples/step-{step:06}/1.png", picture.getvalue())
        samples.append({"step": step, "prompt": MARKUP, "seed": 1, "path": path})
        (run.folder / "samples/index.json").write_text(json.dumps({"format_version": 1, "samples": samples}))
        expect(page.locator(".strip img").nth(len(samples) - 1)).to_have_js_property(
            "naturalWidth", 40 + step, timeout=PATIENCE
        )
    expect(page.locator(".strip figcaption")).to_have_text(["Before training", "Step 30"])


def test_the_workers_page_says_why_a_gpu_takes_no_jobs(page, service, visit):
    problem = "The driver is too old. Run `nvidia-smi`."
    failed = workers.Device("GPU-old", "cuda", "An old card", 0, 0, status="failed", problem=problem)
    service.store.do(workers.register, "broken", [failed, *offer().devices], 60)
    service.store.do(lambda session: session.execute(update(WorkerRow).values(features=0)))
    visit("/workers", service.key)
    expect(page.get_by_text("This worker is out of date").first).to_be_visible()
    card = page.locator(".device", has_text="An old card")
    expect(card.get_by_role("alert")).to_have_text(problem.replace("`", ""))
    expect(card).to_contain_text("Takes no jobs")


def test_a_key_sees_when_its_job_will_start_and_what_it_has_used(page, service, visit, start, settings):
    run, store = start(), service.store
    store.do(workers.register, "old", offer().devices, 60)
    store.do(lambda session: session.execute(update(WorkerRow).values(features=0)))
    store.backdate(run.id, 7200)
    store.do(jobs.heartbeat, store.attempt(run.id), 600, progress={"phase": "training", "tokens": 12345})
    plan = service.http.post("/plans", json=settings, params={"wait": 0}).json()
    visit("/usage")
    expect(page.get_by_role("region", name="All time")).to_contain_text(re.compile(r"2 ?h.*12,345"))
    expect(page.get_by_role("region", name="Plans in the queue")).to_contain_text("out of date")
    service.http.delete(f"/plans/{plan['id']}").raise_for_status()

    store.do(workers.register, "new", offer().devices, 60)
    store.do(jobs.postpone, store.attempt(run.id), HubUnavailableError("The hub is busy."), 3630)
    visit("/")
    expect(page.locator(".projects")).to_contain_text(re.compile("starts in about 1 ?h"))
    service.act(run.id, "cancel")


def test_no_page_is_wider_than_a_phone(page, service, visit, start):
    run, other = start(name="x" * 300, system_prompt="y" * 300), start()
    run.write("train.log", "z" * 300 + "\n")
    service.store.do(workers.register, "w", offer(24, 80).devices, 60)
    page.set_viewport_size({"width": 360, "height": 640})
    paths = {
        "/": ".projects",
        "/new": ".drop",
        "/workers": ".device",
        "/usage": "table",
        f"/compare?ids={run.id},{other.id}": ".line",
    }
    for name, part in {
        "overview": ".line",
        "log": ".log div",
        "details": ".snippet",
        "files": ".files",
    }.items():
        paths[f"/projects/{run.id}/{name}"] = part
    for path, part in paths.items():
        visit(path, service.key)
        expect(page.locator(part).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_a_key_sees_its_name_and_limits_and_an_admin_sees_every_keys(page, service, visit):
    limits = {"max_stored_bytes": 4096, "max_running_jobs": 3, "max_priority": 0}
    key = service.client(service.key).post("/keys", json={"name": "research"} | limits).json()["key"]
    service.client(key).post("/datasets", files={"file": ("a.txt", b"a" * 1024)}).raise_for_status()
    visit("/", key)
    page.get_by_role("link", name="Signed in as research").click()
    expect(page.locator(".limits .figures > div")).to_have_text(
        ["Running jobs0of 3", "Queued jobs0No limit", "Storage1 KiBof 4 KiB", "Highest priority0"]
    )
    expect(everyones := page.get_by_role("region", name="Every key's limits")).to_have_count(0)
    page.refusals = ["401"]
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("API key").fill(service.key)
    page.keyboard.press("Enter")
    expect(page.locator("#key-name")).to_have_text("Signed in as operator")
    expect(everyones.get_by_role("row", name="research").locator("td")).to_have_text(
        ["research", "User", "3", "\N{EN DASH}", "4 KiB", "0"]
    )
    page.get_by_role("link", name="Datasets").click()
    expect(page.get_by_role("row", name="a.txt")).to_contain_text("research")


@pytest.mark.usefixtures("no_data_reports")
def test_a_dataset_is_previewed_trained_on_and_deleted_once_nothing_needs_it(page, service, visit, llama):
    visit("/datasets")
    drop(page, name := MARKUP.replace("/", "") + ".csv", f"question,answer\nTea?,{MARKUP}\n".encode())
    expect(page.get_by_role("region", name="First rows").locator("td")).to_have_text(["Tea?", MARKUP])
    page.get_by_role("link", name="New project").click()
    page.get_by_label("Name", exact=True).fill("Teatime")
    page.get_by_label("Base model").fill(llama)
    page.keyboard.press("Tab")
    page.get_by_role("button", name="Save for later").click()
    expect(page.locator(".heading .badge")).to_have_text("Not started")

    page.get_by_role("link", name="Datasets").click()
    page.get_by_role("button", name=f"Delete {name}").click()
    expect((dialog := page.get_by_role("dialog")).locator("h2, li, button")).to_have_text(
        [f"“{name}” is in use", "TeatimeNot started", "Close"]
    )
    page.keyboard.press("Escape")
    complete(service, service.http.get("/projects").json()["data"][0]["id"])
    page.get_by_role("button", name=f"Delete {name}").click()
    expect(dialog.locator("h2, li")).to_have_text([f"Delete “{name}”?", "TeatimeCompleted"])
    page.get_by_role("button", name="Delete the dataset").click()
    expect(page.get_by_text("No datasets yet")).to_be_visible()
    assert service.http.get("/datasets").json()["data"] == []


def test_a_long_list_grows_by_a_page(page, service, visit):
    for number in range(51):
        service.http.post("/datasets", files={"file": (f"{number}.txt", b"a")}).raise_for_status()
    visit("/datasets")
    page.locator(".listing > div > button").click()
    expect(page.locator(".listing td:first-child")).to_have_text([f"{n}.txt" for n in range(50, -1, -1)])


def test_swagger_ui_calls_a_route_with_a_key_and_asks_no_other_host(page, service):
    page.goto("/docs")
    expect(page.locator(".version-stamp")).to_have_text("OAS 3.1", timeout=PATIENCE)
    page.locator("button.authorize").click()
    page.locator(".modal-ux").get_by_role("textbox").fill(service.key)
    page.keyboard.press("Enter")
    page.locator(".modal-ux .btn-done").click()
    route = page.locator("#operations-keys-list_keys")
    for control in (".opblock-summary-method", ".try-out__btn", ".execute"):
        route.locator(control).click()
    expect(route.locator(".live-responses-table")).to_contain_text('"name": "operator"')


def test_signing_out_takes_the_drafts_and_the_other_tabs_pages_with_it(page, visit):
    page.refusals = ["status of 401"]
    visit("/new")
    other = page.context.new_page()
    other.goto("/#/new")
    for each in (page, other):
        each.get_by_label("Name", exact=True).fill("a secret plan")
    page.get_by_role("button", name="Sign out").click()
    for each in (page, other):
        expect(each.get_by_label("API key")).to_be_visible()
        assert each.evaluate("({ ...sessionStorage })") == {}


@pytest.mark.usefixtures("no_data_reports")
def test_a_page_that_has_been_left_does_not_change_the_address(page, service, settings, visit):
    held, project = [], service.create(settings)

    def leave_before_the_answer():
        visit("/datasets")
        expect(page.get_by_text("No datasets yet")).to_be_visible()
        route = held.pop()
        with page.expect_request_finished(lambda request: request.url == route.request.url):
            route.continue_()
        page.wait_for_event("response", lambda response: "/api/v1/" in response.url)  # the next poll
        assert page.url.endswith("#/datasets")

    page.route("**/project/view.js", lambda route: held.append(route))
    with page.expect_response(f"**/projects/{project}/jobs"):
        visit(f"/projects/{project}")
    leave_before_the_answer()

    page.route("**/clone", lambda route: held.append(route))
    visit(f"/projects/{project}/clone")
    page.get_by_role("button", name="Save for later").click()
    leave_before_the_answer()
