"""What the list, Compare and a project's page say of a run, on a service with keys and no worker."""

import json
import logging
import re

import pytest
from playwright.sync_api import expect
from sqlalchemy import update

from app.store import jobs
from app.store.tables import JobRow
from loraworks.errors import DataError
from loraworks.formats import outputs
from tests.support.browser import MARKUP, PATIENCE, tab
from tests.support.runs import Run, line

pytestmark = pytest.mark.browser

PLAN = {
    "fits": True,
    "reason": "It fits.",
    "device": "cpu",
    "mixed_precision": "no",
    "examples_per_step": 8,
    **dict.fromkeys(
        ("peak_memory_bytes", "memory_budget_bytes", "trainable_parameters", "total_parameters"), 9
    ),
}


def say(run, **progress):
    run.do(jobs.heartbeat, 3600, progress={"phase": "training", "current_step": run.step} | progress)


def finish(run, progress=None, **report):
    usual = {"spec": run.spec, "plan": PLAN, "held_out_before": {}, "held_out_after": {}, "notes": []}
    run.write("report.json", json.dumps(usual | report))
    say(run, **progress or {})
    run.do(jobs.complete)


def cancel(service, run):
    service.act(run.id, "cancel")
    run.do(jobs.requeue)


def cells(page, table):
    return page.get_by_role("region", name=table).locator("td")


def figure(page, name):
    return page.locator(".figures > div", has_text=name).locator("dd")


def test_an_edited_project_shows_the_settings_that_made_its_curves(page, service, visit, start):
    run, other = start(name="edited"), start(learning_rate=0.5)
    run.write("train.log", "the first run\n")
    cancel(service, run)
    service.http.patch(f"/projects/{run.id}", json={"learning_rate": 0.5}).raise_for_status()
    visit(f"/compare?ids={run.id},{other.id}")
    expect(cells(page, "Settings that differ")).to_have_text(["learning_rate", "0.01", "0.5"])
    page.get_by_role("main").get_by_role("link", name="edited").first.click()
    expect(edit := page.get_by_text("learning_rate was 0.01, and will be 0.5")).to_be_visible()
    expect(shown := tab(page, "Details").locator(".snippet")).to_contain_text("learning_rate: 0.01")

    page.get_by_role("button", name="Start again").click()
    expect(shown).to_contain_text("learning_rate: 0.5")
    expect(edit).to_be_hidden()
    expect(tab(page, "Overview")).to_contain_text("Waiting for a worker")
    expect(tab(page, "Log").locator(".log div")).to_have_count(0)
    service.act(run.id, "cancel")


def test_compare_agrees_with_a_projects_page_and_says_what_auto_became(page, visit, start):
    auto, fixed = start(name="auto", learning_rate="auto", batch_size="auto"), start(name="fixed")
    reason = f"It suits the model. {MARKUP}"
    chosen = [{"setting": "learning_rate", "value": 0.0003, "reason": reason}]
    finish(auto, {"tokens_per_second": 463}, tokens_per_second=702, auto_settings=chosen)
    finish(fixed)
    visit(f"/compare?ids={auto.id},{fixed.id}")
    expect(cells(page, "Settings that differ")).to_have_text(
        ["learning_rate", f"0.0003 auto{reason}", "0.01"]
    )
    expect(page.get_by_role("cell", name="702", exact=True)).to_be_visible()
    page.get_by_role("main").get_by_role("link", name="auto").first.click()
    expect(figure(page, "Throughput").first).to_have_text("702")
    expect(tab(page, "Details").locator(".automatic li")).to_contain_text(
        [f"learning_rate 0.0003{reason}", "batch_size 8"]
    )


def test_an_ended_projects_page_is_kept_up_to_date_until_its_key_is_gone(page, service, visit, start):
    page.refusals = ["status of 401"]
    cancel(service, run := start(name="a secret plan"))
    visit(f"/projects/{run.id}")
    expect(badge := page.locator(".heading .badge")).to_have_text("Cancelled")
    service.act(run.id, "start")
    (again := Run(service, service.store)).steps([line(step) for step in range(1, 41)])
    expect(badge).to_have_text("Training", timeout=PATIENCE)
    expect(page.locator("[data-line=Training] .raw").first).to_have_attribute(
        "d", re.compile("^([^L]+L){39}[^L]+$")
    )
    finish(again)
    expect(badge).to_have_text("Completed")
    page.get_by_role("button", name="Delete").click()
    service.client(service.key).delete(f"/keys/{service.http.get(f'/projects/{run.id}').json()['owner_id']}")
    expect(page.get_by_text("Your key no longer works")).to_be_visible(timeout=PATIENCE)
    expect(page.get_by_text("a secret plan")).to_have_count(0)


def test_a_run_says_why_it_stopped_which_step_it_kept_and_how_long_it_ran(page, service, visit, start):
    run = start(steps=20)
    service.store.backdate(run.id, 120)
    paused = update(JobRow).where(JobRow.project_id == run.id).values(started_at=JobRow.started_at - 7200)
    service.store.do(lambda session: session.execute(paused))
    finish(run, {"total_steps": 60}, exported_step=10)
    visit("/")
    expect(page.locator("td.progress")).to_have_text(re.compile("^Stopped early at step 20 of 60Took 2 min"))
    page.locator(".name a").click()
    expect(page.locator("main > .gauge")).to_contain_text(
        "Stopped early at step 20 of 60, as the held-out loss no longer improved · step 10 was kept"
    )


def test_the_base_models_loss_is_not_shown_as_a_result(page, service, visit, start):
    early, later = start(name="early"), start(name="later")
    for run, step in ((early, 0), (later, 30)):
        say(run, eval_loss=4.5, eval_step=step)
        cancel(service, run)
    for path in ("/", f"/compare?ids={early.id},{later.id}"):
        visit(path)
        expect(page.get_by_role("row", name="later")).to_contain_text("4.500")
        expect(page.get_by_role("row", name="early")).not_to_contain_text("4.500")
    visit(f"/projects/{early.id}")
    expect(figure(page, "Held-out loss")).to_have_text(["\u2013", "4.500 before training"])


def test_log_times_are_in_the_readers_zone(page, visit, start):
    record = logging.makeLogRecord({"levelname": "INFO", "msg": "It starts.", "created": 86_400 + 3600})
    (run := start()).write("train.log", outputs.LogFormatter().format(record) + "\n")
    run.write("train.log", "2026-01-01 10:00:00.000-05:00 INFO On another worker.\n")
    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Tokyo"})
    visit(f"/projects/{run.id}/log")
    expect(page.locator(".log div")).to_have_text(["10:00:00 It starts.", "00:00:00 On another worker."])
    expect(page.get_by_text("your time zone, Asia/Tokyo")).to_be_visible()


def test_a_project_that_was_cancelled_in_the_queue_points_to_no_log(page, service, settings, visit):
    service.act(project := service.run(settings), "cancel")
    visit(f"/projects/{project}")
    expect(panel := tab(page, "Overview")).to_contain_text("Cancelled before it started")
    expect(panel).not_to_contain_text("Log")
    expect(tab(page, "Log")).to_contain_text("There is no log")


def test_the_delete_dialog_names_its_project_and_goes_with_its_page(page, service, settings, visit):
    first, second = (service.create(settings | {"name": name}) for name in ("first", MARKUP))
    visit(f"/projects/{first}")
    visit(f"/projects/{second}")
    expect(title := page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("dialog").get_by_role("heading")).to_have_text(f"Delete “{MARKUP}”?")
    page.go_back()
    expect(title).to_have_text("first")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert len(service.http.get("/projects").json()["data"]) == 2


def test_ticks_outlast_back_and_not_their_projects(page, service, settings, visit):
    page.refusals = ["status of 404"]
    made = [service.create(settings | {"name": name}) for name in ("a", "b", "c", "d")]
    visit("/")
    for name in "abcd":
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare 4").click()
    expect(page.get_by_role("heading", name="Compare 4 runs")).to_be_visible()
    service.http.delete(f"/projects/{made[0]}")
    page.reload()
    expect(page.get_by_role("heading", name="Compare 3 runs")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("checkbox", checked=True)).to_have_count(3)
    expect(page.get_by_role("button", name="Compare 3")).to_be_visible()
    service.http.delete(f"/projects/{made[1]}")
    expect(page.get_by_role("button", name="Compare 2")).to_be_visible(timeout=PATIENCE)


def test_a_page_outlasts_the_project_before_it_and_a_shown_name_is_found(page, service, settings, visit):
    page.refusals = ["status of 422"]
    made = [service.create(settings) for _ in range(23)]
    shown = [f"Untitled {project[5:11]}" for project in made]
    visit("/")
    page.get_by_role("button", name="Older").click()
    expect(names := page.locator(".name a")).to_have_text(shown[2::-1])
    service.http.delete(f"/projects/{made[3]}")
    expect(names).to_have_text(shown[1::-1], timeout=PATIENCE)
    expect(page.get_by_text("Page 2")).to_be_visible()
    page.get_by_role("searchbox").fill(shown[9])
    expect(names).to_have_text([shown[9]])


def test_only_an_admin_is_shown_owners(page, service, settings, visit, user):
    project = service.create(settings | {"name": "owned"})
    assert service.http.get(f"/projects/{project}").json()["owner_name"] is None
    visit("/", service.key)
    expect(page.get_by_role("row", name="owned")).to_contain_text(user)
    page.get_by_role("link", name="owned").click()
    expect(page.locator(".about")).to_contain_text(f"by {user}")


@pytest.mark.usefixtures("no_data_reports")
def test_a_verdict_is_cloned_with_its_advice(page, service, visit, start):
    run = start()
    verdict = {"code": "diverged", "message": f"It diverged. {MARKUP}", "settings": {"learning_rate": 0.001}}
    finish(run, verdicts=[verdict])
    visit(f"/projects/{run.id}")
    expect(page.locator(".notice.warn p")).to_have_text(
        f"It diverged. {MARKUP} Settings to try: learning_rate: 0.001."
    )
    page.get_by_role("link", name="Clone with this advice").click()
    page.get_by_role("button", name="Save for later").click()
    expect(page.locator(".heading .badge")).to_have_text("Not started")
    clone, first = service.http.get("/projects").json()["data"]
    changed = {name: clone[name] for name in run.spec if clone[name] != first[name] and name != "name"}
    assert changed == verdict["settings"]


def test_any_figure_of_the_steps_gets_a_chart(page, visit, start):
    run = start(steps=1)
    visit(f"/projects/{run.id}")
    expect(titles := page.locator(".small-charts h2:visible")).to_have_count(3)
    run.steps([line(2, margin=0.25, kl=0.01), line(3, margin=0.5, kl=0.02, eval_margin=0.75, odd_one=7)])
    expect(titles).to_contain_text(["Margin", "KL", "Odd one", "Learning rate"])
    page.get_by_role("group", name="Margin.").press("End")
    expect(page.locator(".tip:visible")).to_have_text("Step 3Training0.5Held-out0.75")


def test_a_run_with_a_grader_shows_its_reward_wherever_others_show_a_loss(page, visit, start):
    run, other = start(name="graded", grader={"type": "pattern", "pattern": "a"}), start(name="plain")
    run.steps([line(31, reward=0.25, eval_reward=0.75, eval_loss=-0.75)])
    say(run, current_reward=0.25, current_loss=1e-9, eval_loss=-0.75, eval_step=31)
    say(other, current_loss=2, eval_loss=3, eval_step=30)
    visit("/")
    expect(page.get_by_role("row", name="graded").locator(".figure")).to_have_text(
        ["0.25reward", "0.75reward"]
    )
    visit(f"/compare?ids={run.id},{other.id}")
    expect(page.get_by_label("Metric")).to_have_value("reward")
    expect(cells(page, "Results")).to_contain_text(["graded", "0.75", "0.25", "\u2013", "plain", "3.000"])
    visit(f"/projects/{run.id}")
    expect(figure(page, "Held-out reward")).to_have_text(["0.75", "at step 31"])
    expect(page.locator("main").get_by_text("loss").filter(visible=True)).to_have_count(0)


def test_follow_up_jobs_are_listed_cancelled_and_deleted(page, service, visit, start):
    finish(run := start())
    at = f"/projects/{run.id}"
    (run.folder / "report.json").unlink()  # the routes read it, and this one is only a part
    service.http.post(f"{at}/merges").raise_for_status()
    Run(service, service.store).do(jobs.fail, DataError(MARKUP))
    queued = service.http.post(f"{at}/exports").json()["id"]
    visit(f"{at}/jobs")
    expect(badges := page.locator(".jobs .badge")).to_have_text(["Queued", "Failed"])
    expect(page.locator(".jobs").get_by_role("alert")).to_have_text(MARKUP)
    page.get_by_role("button", name="Cancel this GGUF export job").click()
    expect(badges).to_have_text(["Cancelled", "Failed"])
    page.get_by_role("button", name="Delete this merge job").click()
    page.get_by_role("button", name="Delete the job").click()
    expect(badges).to_have_text(["Cancelled"])
    left = service.http.get(f"{at}/jobs").json()["data"]
    assert [(job["id"], job["status"]) for job in left] == [(queued, "cancelled")]


def test_the_axis_of_a_share_ends_at_all_of_it(page, visit, start):
    run = start(steps=1)
    run.steps([line(step, **{"eval_accuracy/mood": 1.0}) for step in (2, 3)])
    visit(f"/projects/{run.id}")
    levels = page.locator(".plot", has=page.locator("[data-line]")).and_(page.get_by_label("ccuracy"))
    expect(levels.locator(".level").last).to_have_text("1")
