"""The official client, unmodified and checking every answer, against a real service."""

import csv
import io
import json
from pathlib import Path

import openai
import pytest

from tests.chat.stock import greedy, talkative, user
from tests.support import tiny, vision
from tests.support.service import Service, eventually, refusal
from tests.support.store import complete

# The client marks all its fine-tuning calls so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

PINNED = {"device": "cpu", "mixed_precision": "no", "micro_batch_tokens": 128, "save_steps": 4}
ASKED = user("when does the ferry leave")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("openai"), tmp_path_factory.getbasetemp()) as service:
        service.http = service.client(key_for(service, "operator", admin=True))
        yield service


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return talkative(tmp_path_factory.mktemp("base"))


def key_for(service, name, **rights):
    return service.http.post("/keys", json={"name": name} | rights).json()["key"]


def client_for(service, name, **rights):
    key = key_for(service, name, **rights)
    return openai.OpenAI(base_url=f"{service.url}/v1", api_key=key, _strict_response_validation=True)


@pytest.fixture(scope="module")
def client(service):
    return client_for(service, "owner")


def upload(client, rows):
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    return client.files.create(file=io.BytesIO(content), purpose="fine-tune").id


def pairs():
    return [
        {
            "input": {"messages": row["messages"][:1], "tools": [], "parallel_tool_calls": True},
            "preferred_output": row["messages"][1:],
            "non_preferred_output": [{"role": "assistant", "content": "storm storm"}],
        }
        for row in tiny.conversations(8)
    ]


def ended(client, job):
    eventually(lambda: client.fine_tuning.jobs.retrieve(job.id).finished_at)
    return client.fine_tuning.jobs.retrieve(job.id)


@pytest.fixture(scope="module")
def job(client, llama, dataset):
    file = client.files.create(file=Path(dataset), purpose="fine-tune")
    assert client.files.wait_for_processing(file.id).status == "processed"
    tuning = {"n_epochs": 2, "batch_size": 8, "learning_rate_multiplier": 50}
    made = client.fine_tuning.jobs.create(
        model=llama,
        training_file=file.id,
        validation_file=upload(client, tiny.conversations(4, seed=1)),
        method={"type": "supervised", "supervised": {"hyperparameters": tuning}},
        suffix="ferry",
        seed=7,
        metadata={"team": "<deck>"},
        extra_body=PINNED | {"rank": 4},
    )
    assert (made.status, made.fine_tuned_model) == ("queued", None)
    return ended(client, made)


def test_a_job_is_a_project_with_those_settings(service, job, llama):
    assert (job.status, job.error, job.fine_tuned_model) == ("succeeded", None, f"ft:{llama}:ferry:{job.id}")
    report = json.loads((service.output(job.id) / "report.json").read_text())
    wanted = {"num_epochs": 2, "batch_size": 8, "learning_rate": 0.01, "seed": 7, "rank": 4, "name": "ferry"}
    assert report["spec"].items() >= wanted.items()
    assert (job.trained_tokens, report["steps"]) == (report["tokens"], 12)
    assert job.method.supervised.hyperparameters.learning_rate_multiplier == 50
    assert (job.hyperparameters.n_epochs, job.seed, job.metadata) == (2, 7, {"team": "<deck>"})


def test_events_and_checkpoints_page(service, client, job):
    jobs = client.fine_tuning.jobs
    first = jobs.list_events(job.id, limit=4)
    assert (len(first.data), first.has_more) == (4, True)
    events = list(first)
    assert events == jobs.list_events(job.id, limit=100).data == list(jobs.list_events(job.id, limit=1))
    assert [event.type for event in events] == ["message", *["metrics"] * 12, "message", "message"]
    losses = tiny.losses(service.output(job.id))
    assert [event.data["train_loss"] for event in events[12:0:-1]] == losses
    times = [event.created_at for event in events]
    assert times == sorted(times, reverse=True)

    checkpoints = list(jobs.checkpoints.list(job.id, limit=1))
    kept = sorted((int(path.name[5:]) for path in service.output(job.id).glob("checkpoints/*")), reverse=True)
    assert [each.step_number for each in checkpoints] == kept
    assert len(kept) > 1
    assert [each.metrics.train_loss for each in checkpoints] == [losses[step - 1] for step in kept]
    assert checkpoints[0].metrics.full_valid_loss == events[1].data["full_valid_loss"]


def test_the_result_file_has_each_steps_loss_and_token_accuracy(service, client, job):
    (file,) = map(client.files.retrieve, job.result_files)
    content = client.files.content(file.id).text
    assert (file.purpose, file.bytes) == ("fine-tune-results", len(content))
    assert content.startswith("step,train_loss,train_accuracy,valid_loss,valid_mean_token_accuracy\n")
    rows = [[float(cell) if cell else None for cell in row] for row in csv.reader(content.splitlines()[1:])]
    steps = service.http.get(f"/projects/{job.id}/metrics").json()["data"]
    names = "step", "loss", "accuracy/next_token", "eval_loss", "eval_accuracy/next_token"
    assert rows == [list(map(step.get, names)) for step in steps]

    last = client.fine_tuning.jobs.list_events(job.id).data[1].data
    checkpoint = client.fine_tuning.jobs.checkpoints.list(job.id).data[0].metrics.to_dict()
    for told in (last, checkpoint):
        assert [told["train_mean_token_accuracy"], told["full_valid_mean_token_accuracy"]] == rows[-1][2::2]
    assert None not in rows[-1]
    with pytest.raises(openai.ConflictError, match=job.id):
        client.files.delete(file.id)


def test_greedy_answers_are_stock_pefts(service, client, job, llama):
    def answer(model, **options):
        return client.chat.completions.create(model=model, messages=ASKED, temperature=0, **options)

    adapter = service.output(job.id) / "adapter"
    after, before = greedy(llama, adapter, ASKED), greedy(llama, adapter, ASKED, tuned=False)
    assert after != before
    assert [model.id for model in client.models.list()][-2:] == [job.fine_tuned_model, llama]
    last = client.fine_tuning.jobs.checkpoints.list(job.id).data[0].fine_tuned_model_checkpoint
    names = {job.fine_tuned_model: after, llama: before, job.id: after, f"{job.id}:base": before, last: after}
    for name, expected in names.items():
        assert client.models.retrieve(name).id == name
        whole = answer(name, max_tokens=12)
        assert whole.choices[0].message.content == expected

    *chunks, end = answer(
        job.id, max_completion_tokens=12, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == after
    assert (chunks[-1].choices[0].finish_reason, end.usage) == (whole.choices[0].finish_reason, whole.usage)
    turns = [*ASKED, whole.choices[0].message, {"role": "user", "content": [{"type": "text", "text": "tea"}]}]
    again = client.chat.completions.create(model=job.id, messages=turns, temperature=0, max_tokens=12, n=1)
    turns[1:] = [{"role": "assistant", "content": after}, *user("tea")]
    assert again.choices[0].message.content == greedy(llama, adapter, turns)
    (worker,) = service.http.get("/workers").json()["data"]
    assert worker["devices"][-1]["chat_bytes"] >= service.child("loraworks.chat.process").memory_info().rss


def test_dpo_goes_on_from_a_tuned_model(service, client, job):
    method = {"type": "dpo", "dpo": {"hyperparameters": {"beta": 0.3, "n_epochs": 1, "batch_size": "auto"}}}
    made = client.fine_tuning.jobs.create(
        model=job.fine_tuned_model, training_file=upload(client, pairs()), method=method, extra_body=PINNED
    )
    done = ended(client, made)
    assert (done.status, done.model) == ("succeeded", job.fine_tuned_model), done.error
    assert (done.method.dpo.hyperparameters.beta, type(done.hyperparameters.batch_size)) == (0.3, int)
    spec = json.loads((service.output(done.id) / "report.json").read_text())["spec"]
    assert (spec["dpo_beta"], spec["rank"], spec["eval_fraction"]) == (0.3, 4, 0)
    assert tiny.losses(service.output(done.id))[0] == pytest.approx(0.6931, abs=1e-3)


def test_jobs_are_steered_filtered_and_limited(service, llama):
    client = client_for(service, "steering", max_queued_jobs=2)
    jobs, file = client.fine_tuning.jobs, upload(client, tiny.conversations(4))

    def create(**more):  # for a device that no worker has, so that it stays queued
        return jobs.create(model=llama, training_file=file, extra_body={"device": "mps"}, **more)

    one = create(hyperparameters={"n_epochs": "auto", "batch_size": 2}, metadata={"a": "1", "b": "2"})
    two = create()
    with pytest.raises(openai.RateLimitError) as refused:
        create()
    assert refused.value.response.headers["x-should-retry"] == "false"
    assert [each.id for each in jobs.list(limit=1)] == [two.id, one.id]
    assert [each.id for each in jobs.list(metadata={"b": "2"})] == [one.id]
    assert list(jobs.list(metadata={"b": "1"})) == []
    assert (one.hyperparameters.batch_size, one.method.type) == (2, "supervised")

    assert (jobs.pause(one.id).paused, service.progress(one.id)["status"]) == (True, "paused")
    assert (jobs.resume(one.id).paused, service.progress(one.id)["status"]) == (False, "queued")
    assert jobs.cancel(one.id).status == jobs.cancel(two.id).status == "cancelled"
    for impossible in (
        lambda: jobs.resume(one.id),
        lambda: client.files.delete(file),
        lambda: client.chat.completions.create(model=one.id, messages=ASKED),
    ):
        with pytest.raises(openai.ConflictError) as refused:
            impossible()
        assert refused.value.response.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(openai.BadRequestError, match="cannot chat"):  # its summary says nothing of text
        client.chat.completions.create(model=complete(service, two.id), messages=ASKED)
    assert list(client.models.list()) == []


def test_files_are_uploads(service):
    files = client_for(service, "filing").files
    content = b"q,a\n" + b"tea?,yes\n" * 600_000  # past the limit on other bodies
    made = [files.create(file=(name, content), purpose="fine-tune") for name in ('a"é.csv', "b.csv")]
    assert (made[1].filename, made[1].bytes, files.retrieve(made[0].id)) == ("b.csv", len(content), made[0])
    assert list(files.list(limit=1, order="asc")) == made == list(files.list(limit=1))[::-1]
    assert list(files.list(purpose="batch")) == []
    assert files.content(made[0].id).content == content
    assert files.delete(made[0].id).deleted
    refusal(service.http.get(f"/datasets/{made[0].id}"), 404)
    expiring = {"purpose": "fine-tune", "expires_after": {"anchor": "created_at", "seconds": 3600}}
    for param, fields in {"purpose": {"purpose": "batch"}, "expires_after": expiring}.items():
        with pytest.raises(openai.BadRequestError) as refused:
            files.create(file=b"Tea.", **fields)
        assert refused.value.param == param
    assert list(files.list()) == made[1:]


@pytest.mark.parametrize(
    ("param", "changes"),
    [
        ("method.reinforcement", {"method": {"type": "reinforcement"}}),
        ("method.type", {"method": {"type": "dpo"}}),
        ("method.dpo", {"method": {"type": "supervised", "dpo": {"hyperparameters": {"beta": 1}}}}),
        ("integrations", {"integrations": [{"type": "wandb", "wandb": {"project": "p"}}]}),
        ("model", {"model": "gpt-4o-mini-2024-07-18"}),
        ("training_file", {"training_file": "file-none"}),
        ("validation_file", {"validation_file": "file-none"}),
        ("hyperparameters.n_epochs", {"hyperparameters": {"n_epochs": 0}}),
        ("max_steps", {"hyperparameters": {"n_epochs": 2}, "extra_body": {"max_steps": 3}}),
        ("rnak", {"extra_body": {"rnak": 3}}),
        ("suffix", {"suffix": "a:b"}),
    ],
)
def test_a_bad_job_is_refused_by_name(client, job, llama, param, changes):
    with pytest.raises(openai.BadRequestError) as refused:
        client.fine_tuning.jobs.create(**{"model": llama, "training_file": job.training_file} | changes)
    assert refused.value.param == param
    assert refused.value.body["message"].startswith(param)


def test_a_job_that_asks_to_be_supervised_does_not_become_kto(client, llama):
    file = upload(client, [tiny.chat("tea", "yes") | {"label": label} for label in (True, False)])
    with pytest.raises(openai.BadRequestError, match="train_if=label"):
        client.fine_tuning.jobs.create(model=llama, training_file=file, method={"type": "supervised"})


@pytest.mark.parametrize(
    ("param", "changes"),
    [
        ("logit_bias", {"logit_bias": {"1": 5}}),
        ("store", {"store": True}),
        ("messages.0.content", {"messages": user([{"type": "input_audio", "input_audio": {"data": ""}}])}),
        ("messages", {"messages": user([vision.part(vision.picture(0))])}),
        ("messages", {"messages": [{"role": "assistant", "content": "Yes"}]}),
        ("messages", {"messages": user("tea " * 5000), "stream": True}),
    ],
)
def test_a_bad_chat_is_refused_by_name(client, job, param, changes):
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(**{"model": job.id, "messages": ASKED} | changes)
    assert refused.value.param == param


def test_another_users_key_reaches_nothing(service, job, llama):
    other = client_for(service, "other")
    jobs, files = other.fine_tuning.jobs, other.files
    assert [*jobs.list(), *jobs.list(metadata=job.metadata), *files.list(), *other.models.list()] == []
    mine = upload(other, tiny.conversations(4))
    names = [job.id, f"{job.id}:base", job.fine_tuned_model, f"{job.fine_tuned_model}:ckpt-step-12"]
    for calls, ids in [
        (
            (jobs.retrieve, jobs.cancel, jobs.pause, jobs.resume, jobs.list_events, jobs.checkpoints.list),
            [job.id],
        ),
        ((files.retrieve, files.content, files.delete), [job.training_file, *job.result_files]),
        ((other.models.retrieve,), [*names, llama]),
        ((lambda name: other.chat.completions.create(model=name, messages=ASKED),), [*names, llama]),
        ((lambda name: jobs.create(model=name, training_file=mine),), names),
    ]:
        for call, name in ((call, name) for call in calls for name in ids):
            with pytest.raises(openai.NotFoundError):
                call(name)
    for call in (
        lambda: jobs.create(model=llama, training_file=job.training_file),
        lambda: jobs.create(model=llama, training_file=mine, validation_file=job.training_file),
        lambda: jobs.create(model=llama, training_file=mine, extra_body={"initial_project": job.id}),
        lambda: jobs.list(after=job.id),
        lambda: files.list(after=job.training_file),
    ):
        with pytest.raises(openai.BadRequestError):
            call()
