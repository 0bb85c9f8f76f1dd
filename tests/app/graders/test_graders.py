"""Graders in a real service: through the client, the command line and OpenAI's own client."""

import io
import json

import openai
import pytest

import loraworks
from tests.support import tiny
from tests.support.service import Service, refusal

pytestmark = [pytest.mark.serving, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

EQUAL = {
    "type": "string_check",
    "name": "equal",
    "operation": "eq",
    "input": "{{sample.output_json.city}}",
    "reference": "{{item.city}}",
}
LENGTH = {"type": "python", "name": "length"}
BOTH = {"type": "multi", "graders": {"a": EQUAL, "b": LENGTH}, "calculate_output": "a + b / 100"}


def judged_by(model):
    asked = [{"role": "user", "content": "Score {{sample.output_text}}"}]
    sampling = {"max_completions_tokens": 200}
    return {"type": "score_model", "name": "j", "model": model, "input": asked, "sampling_params": sampling}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    (folder / "length.py").write_text(
        "def grade(sample, item):\n    return len(sample['output_text']) / item['n']"
    )
    with Service(
        tmp_path_factory.mktemp("graders"), tmp_path_factory.getbasetemp(), graders=folder
    ) as service:
        service.admin = service.client(
            service.http.post("/keys", json={"name": "a", "admin": True}).json()["key"]
        )
        service.key = service.admin.post("/keys", json={"name": "owner"}).json()["key"]
        service.http = service.client(service.key)
        yield service


@pytest.fixture(scope="module")
def stock(service):
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key=service.key, _strict_response_validation=True)


@pytest.fixture(scope="module")
def judge(service, settings):
    service.wait(project := service.run(settings | {"max_steps": 1}), "completed")
    return project


def test_the_client_and_the_command_try_a_grader_with_an_installed_part(service, command, tmp_path):
    client, item = loraworks.Client(service.url, service.key), {"city": "Oslo", "n": 2}
    result = client.grade(BOTH | {"pass_threshold": 1}, '{"city": "Oslo"}', item)
    assert (result.reward, result.parts, result.passed, result.error) == (1.08, {"a": 1, "b": 8}, True, None)
    with pytest.raises(loraworks.DataError, match='no column "city"'):
        client.grade(EQUAL, "x", {"town": "Oslo"})
    calls = [{"name": "f", "arguments": {"x": 1}}]
    grader = {"type": "tool_call", "reference": "{{item.calls}}"}
    assert client.grade(grader, "", {"calls": calls}, tool_calls=calls).reward == 1

    (config := tmp_path / "job.yaml").write_text(json.dumps({"grader": LENGTH}))
    remote = ["--service", "--url", service.url, "--key", service.key]
    failed = command("grade", config, "tea", "--item", '{"n": 0}', *remote)
    assert (failed.status, failed.out) == (1, "reward: 0\n") and "ZeroDivisionError" in failed.err


def test_openais_client_validates_and_runs_graders(service, stock):
    # Its types give a multi grader only one part, which matters only to strict validation.
    usual = openai.OpenAI(base_url=stock.base_url, api_key=service.key)
    assert usual.fine_tuning.alpha.graders.validate(grader=BOTH).grader.calculate_output == "a + b / 100"
    graders = stock.fine_tuning.alpha.graders
    assert graders.validate(grader=EQUAL).grader.to_dict() == EQUAL
    ran = graders.run(grader=BOTH, model_sample='{"city": "Bergen"}', item={"city": "Oslo", "n": 1})
    assert (ran.reward, ran.sub_rewards) == (0.18, {"a": 0, "b": 18})
    assert not any(ran.metadata.errors.to_dict().values())
    errors = graders.run(grader=LENGTH, model_sample="tea").metadata.errors
    assert errors.python_grader_runtime_error and "KeyError" in errors.python_grader_runtime_error_details


@pytest.mark.parametrize(
    ("grader", "param", "words"),
    [
        (LENGTH | {"source": "def grade(sample, item): ..."}, "grader.source", "no request may carry code"),
        (LENGTH | {"name": "lenght"}, "grader", "not installed"),
        ({"type": "json_schema", "schema": {"required": 1}}, "grader", "invalid at $.required"),
        (judged_by("proj-123"), "grader.model", "is not a project's model"),
        (judged_by("gpt-4.1-2025-04-14"), "grader", "is one of OpenAI's"),
        ({"type": "label_model"}, "grader.type", "use score_model"),
        (judged_by("/etc"), "grader.model", "outside the data roots"),
        (judged_by("no/such/folder"), "grader.model", "neither a folder that exists"),
    ],
)
def test_a_grader_that_cannot_work_is_refused_before_a_project_exists(
    service, stock, settings, grader, param, words
):
    error = refusal(service.http.post("/projects", json=settings | {"grader": grader}), 422)
    assert (error["param"], words in error["message"]) == (param, True), error
    with pytest.raises(openai.BadRequestError) as refused:
        stock.fine_tuning.alpha.graders.validate(grader=grader)
    assert refused.value.body == error


def test_a_projects_model_grades_for_its_owner_alone(service, stock, settings, judge):
    ran = stock.fine_tuning.alpha.graders.run(grader=judged_by(judge), model_sample="tea")
    assert ran.metadata.token_usage > 0 and ran.metadata.sampled_model_name == judge
    assert 0 <= ran.reward <= 1 and '"result"' in ran.metadata.reason

    other = service.client(service.admin.post("/keys", json={"name": "other"}).json()["key"])
    body = {"grader": judged_by(judge), "model_sample": "tea"}
    assert "There is no model" in refusal(other.post("/graders/run", json=body), 404)["message"]
    refused = refusal(other.post("/projects", json=settings | {"grader": judged_by(judge)}), 422)
    assert refused["param"] == "grader.model"


def test_openais_client_runs_reinforcement_fine_tuning(service, stock, llama, judge):
    rows = [{"messages": row["messages"][:1], "gold": "tea dog"} for row in tiny.conversations(4)]
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    file = stock.files.create(file=io.BytesIO(content), purpose="fine-tune").id
    close = EQUAL | {"type": "text_similarity", "evaluation_metric": "fuzzy_match"}
    close = {k: v for k, v in close.items() if k != "operation"} | {"input": "{{sample.output_text}}"}

    def create(grader, validation_file=file, **tuning):
        tuning = {"n_epochs": 1, "batch_size": 2, "compute_multiplier": 0.5, "eval_interval": 1} | tuning
        exam = {"kind": "grader", "id": file, "max_new_tokens": 4, "grader": judged_by(judge)}
        return stock.fine_tuning.jobs.create(
            model=llama,
            training_file=file,
            validation_file=validation_file,
            method={"type": "reinforcement", "reinforcement": {"grader": grader, "hyperparameters": tuning}},
            extra_body={
                "max_completion_tokens": 6,
                "device": "cpu",
                "mixed_precision": "no",
                "evaluations": [exam],
            },
        )

    for param, grader, tuning in [
        ("method.reinforcement.grader", close, {}),  # the rows have no column `city`
        ("method.reinforcement.grader.source", LENGTH | {"source": "..."}, {}),
        ("method.reinforcement.hyperparameters.reasoning_effort", close, {"reasoning_effort": "high"}),
        ("compute_multiplier", close, {"compute_multiplier": 0.1}),
        ("eval_interval", close, {"validation_file": None}),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            create(grader, **tuning)
        assert refused.value.param == param, refused.value.body

    job = create(grader := close | {"reference": "{{item.gold}}"}, reasoning_effort="default")
    assert job.id in refusal(service.http.delete(f"/projects/{judge}"), 409)["message"]
    service.wait(job.id, "completed")
    done, output = stock.fine_tuning.jobs.retrieve(job.id), service.output(job.id)
    method = done.method.reinforcement
    assert (done.status, method.grader.to_dict(), method.hyperparameters.compute_multiplier) == (
        "succeeded",
        grader,
        0.5,
    )
    events = [e.data for e in stock.fine_tuning.jobs.list_events(job.id) if e.type == "metrics"]
    lines = tiny.read_jsonl(output / "metrics.jsonl")[::-1]
    assert len(lines) == 2 and all(0 < line["reward"] < 1 for line in lines)
    assert [(e["train_reward_mean"], e["valid_reward_mean"]) for e in events] == [
        (line["reward"], line["eval_reward"]) for line in lines
    ]
    assert "train_reward_mean" in stock.files.content(done.result_files[0]).text
    # The worker fetched the other project, and the job loaded it as the evaluation's judge.
    judged = tiny.read_jsonl(output / "evaluations" / "grader.jsonl")
    assert len(judged) == 4 and all(row["reason"].startswith("The model replied") for row in judged)
