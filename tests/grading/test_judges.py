"""The `score_model` grader, with a judge that it loads and with one on the operator's server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import TypeAdapter

from loraworks import SpecError, plan, train
from loraworks.errors import GraderError
from loraworks.grading.parts import GraderContext
from loraworks.grading.runner import GraderRunner
from loraworks.grading.samples import Sample
from loraworks.spec import Spec
from loraworks.spec.graders import Grader
from loraworks.spec.paths import confine
from loraworks.system import host
from loraworks.system.sizes import GIB
from tests.support import tiny

MESSAGES = [{"role": "developer", "content": "Is it {{item.answer}}?"}, {"content": "{{sample.output_text}}"}]


def settings_of(model, **more):
    return {"type": "score_model", "model": model, "input": MESSAGES, "range": [1, 5]} | more


def runner_of(model, **more):
    grader = TypeAdapter(Grader).validate_python(settings_of(model, **more))
    return GraderRunner(grader, context=GraderContext("cpu"))


def grades(runner, *answers):
    return runner.grade([({"answer": "tea"}, Sample(answer)) for answer in answers])


class EchoingJudge(BaseHTTPRequestHandler):
    """Replies with the answer that it is asked to grade, so that a test decides each reply."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = body["messages"][-1]["content"].partition("\n")[0]
        is_first = all(earlier != body for *_, earlier in self.server.requests)
        self.server.requests.append((self.path, self.headers["Authorization"], body))
        if answer == "hang":
            self.server.released.wait()
            return
        is_refused = answer == "refuse" or self.headers["Authorization"] != "Bearer secret"
        self.send_response(401 if is_refused else 503 if answer == "2" and is_first else 200)
        self.end_headers()
        reply = {"choices": [{"message": {"content": answer}}], "usage": {"total_tokens": 9}}
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoingJudge) as server:
        server.requests, server.released = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("LORAWORKS_JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1/")
        monkeypatch.setenv("LORAWORKS_JUDGE_MODELS", "other, judge:8b")
        monkeypatch.setenv("LORAWORKS_JUDGE_API_KEY", "secret")
        yield server
        server.released.set()
        server.shutdown()


def test_the_operators_server_is_asked_and_its_scores_are_clipped(server):
    replies = ['{"reasoning": "\\"result\\": 1", "result": 4.5}', '{"result": 99}', "2", "Good!", "refuse"]
    found = grades(runner_of("judge:8b", sampling_params={"reasoning_effort": "low", "seed": 3}), *replies)
    assert [grade.reward for grade in found] == [4.5, 5, 2, 0, 0]  # the third was tried again after a 503
    assert "found no score" in found[3].error and "status 401" in found[4].error
    assert (len(server.requests), found[0].judge_tokens) == (6, 9)
    path, key, body = server.requests[0]
    assert (path, key, body["model"], body["seed"]) == (
        "/v1/chat/completions",
        "Bearer secret",
        "judge:8b",
        3,
    )
    assert body["messages"][0] == {"role": "system", "content": "Is it tea?"}
    assert body["response_format"]["json_schema"]["schema"]["required"] == ["reasoning", "result"]


def test_a_server_that_hangs_on_one_batch_does_not_end_the_job(server):
    found = grades(runner_of("judge:8b", timeout_seconds=0.2), *["hang"] * 16)
    assert all(grade.timed_out and "did not finish within 0.2 seconds" in grade.error for grade in found)


def test_a_server_that_refuses_the_key_fails_the_job_before_training(server, settings, tmp_path, monkeypatch):
    runner_of("judge:8b").try_judges(lambda: None)  # any reply will do, even one with no score
    monkeypatch.setenv("LORAWORKS_JUDGE_API_KEY", "wrong")
    exam = tiny.write_jsonl(tmp_path / "exam.jsonl", [{"prompt": "tea", "answer": "tea"}])
    evaluation = {"kind": "grader", "path": exam, "grader": settings_of("judge:8b", name="taste")}
    with pytest.raises(GraderError, match=r'"taste" got the HTTP status 401 .* training has not begun'):
        train(settings | {"evaluations": [evaluation]}, tmp_path / "run")
    assert len(server.requests) == 2


@pytest.mark.slow
def test_a_job_plans_for_the_memory_that_its_judge_leaves_and_then_frees_it(settings, tmp_path, monkeypatch):
    free = [64 * GIB]
    monkeypatch.setattr(host, "free_memory", lambda: free[-1])
    monkeypatch.setattr(GraderRunner, "load_judges", lambda self, poll: free.append(GIB))
    monkeypatch.setattr(GraderRunner, "close", lambda self: free.append(64 * GIB))
    prompts = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "tea", "answer": "tea"}])
    job = {"dataset_path": prompts, "grader": settings_of("a/judge"), "max_completion_tokens": 2}
    budget = plan(settings | job | {"eval_fraction": 0})["memory_budget_bytes"]
    assert budget < host.peak_resident() + GIB
    assert free == [64 * GIB, GIB, 64 * GIB]


def test_a_judges_folder_must_be_inside_the_data_roots(server, tmp_path):
    def confined(model):
        grader = {"type": "multi", "graders": {"j": settings_of(model)}, "calculate_output": "j"}
        spec = Spec.parse({"base_model": "a/b", "dataset_id": "file-1", "grader": grader})
        return confine(spec, [tmp_path]).grader.graders["j"].model

    (tmp_path / "judge").mkdir()
    assert confined("judge") == str(tmp_path / "judge")
    for name in ("judge:8b", "a/judge", "ft:a/b::proj-12"):
        assert confined(name) == name
    with pytest.raises(SpecError, match=r"grader\.graders\.j\.model .* leads outside the data roots"):
        confined("../elsewhere")


def test_a_projects_model_needs_its_service():
    with pytest.raises(SpecError, match="only its service can load"):
        runner_of("ft:a/b::proj-12")


@pytest.mark.slow
def test_a_judge_that_is_loaded_is_held_to_the_range_and_repeats_itself(llama):
    answers = ["tea", "the ferry leaves", "tea", "dog " * 5000]
    with runner_of(llama, sampling_params={"max_completions_tokens": 200}) as runner:
        first, other, same, too_long = grades(runner, *answers)
    for grade in (first, other):
        assert grade.reason.startswith("The model replied: {") and 1 <= grade.reward <= 5
    assert same == first and other.judge_tokens != first.judge_tokens
    assert "could not ask its model: messages has 5,0" in too_long.error
