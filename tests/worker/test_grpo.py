"""A GRPO job through a real service, with its trainer killed on the way."""

import json

import pytest

import loraworks
from tests.support import tiny
from tests.support.service import Service, eventually, refusal

pytestmark = pytest.mark.slow


def test_a_killed_job_ends_as_an_unbroken_run_and_its_answers_can_be_read(
    settings, tmp_path, tmp_path_factory, command
):
    job = settings | {"grader": {"type": "pattern", "pattern": "[aeiou]"}, "max_completion_tokens": 4}
    job |= {"batch_size": 2, "num_generations": 4, "max_steps": 30, "save_steps": 3}
    report = loraworks.train(job, local := tmp_path / "unbroken")
    groups = tiny.read_jsonl(local / "graded_answers.jsonl")

    with Service(
        tmp_path_factory.mktemp("grpo"), tmp_path_factory.getbasetemp(), spare_trainer=False
    ) as service:
        missing = {"type": "string_check", "reference": "{{item.answer}}"}
        assert (
            'no column "answer"'
            in refusal(service.http.post("/projects", json=job | {"grader": missing}), 422)["message"]
        )
        client = loraworks.Client(service.url)
        project = client.start(client.create(job)).id
        trainer = service.trainer()
        eventually(lambda: list(service.home.glob("*/*/output/checkpoints/step-*")))
        trainer.kill()
        served = client.wait(project)

        assert "Going on from the checkpoint" in service.http.get(f"/projects/{project}/logs").text
        assert tiny.same_tensors(tiny.adapter(service.output(project)), tiny.adapter(local))
        assert served["held_out_after"] == report["held_out_after"]
        assert list(client.graded_answers(project)) == groups  # two pages
        assert list(client.graded_answers(project, after=28)) == groups[28:]
        for run in (project, local):
            assert json.loads(command("answers", run, "--json", "--url", service.url).out) == groups[-3:]
        shown = command("answers", project, "--step", 2, "--limit", 1, "--url", service.url).out
        assert ("Step 2, chat.jsonl row" in shown, "Step 3" in shown) == (True, False)
        assert (
            f"{report['held_out_after']['reward']:.4f}"
            in command("status", project, "--url", service.url).out
        )
    assert command("answers", tmp_path).status == 2
