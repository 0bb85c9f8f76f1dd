"""A base model as a teacher that writes the answers, here and through a service."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import loraworks
from tests.support import tiny
from tests.support.service import Service, refusal

pytestmark = pytest.mark.slow

PROMPTS = [row["messages"][0]["content"] for row in tiny.conversations(12)]


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("prompts") / "in.jsonl", [{"prompt": p} for p in PROMPTS])


@torch.no_grad()
def stock_answer(teacher, prompt, system=None):
    tokenizer, model = AutoTokenizer.from_pretrained(teacher), AutoModelForCausalLM.from_pretrained(teacher)
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    chat = bool(tokenizer.chat_template)
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True) if chat else tokenizer(prompt)
    ids = torch.tensor([ids["input_ids"]])
    new = model.generate(ids, max_new_tokens=6, do_sample=False, eos_token_id=[2, 4])[0, ids.shape[1] :]
    return tokenizer.decode(new, skip_special_tokens=True).strip()


@pytest.mark.parametrize("has_template", [True, False])
def test_its_answers_are_stock_transformers_and_train_as_they_are(
    command, settings, prompts, tmp_path, has_template
):
    teacher = tiny.save_model(tmp_path / "teacher", "qwen3", **({} if has_template else {"template": None}))
    system, output = "tea" if has_template else None, tmp_path / "answers.jsonl"
    given = ["max_new_tokens=6", "mixed_precision=no", *["system_prompt=tea"] * has_template]
    done = command("predict", teacher, prompts, "--output", output, *(f"--set={each}" for each in given))
    assert done.status == 0, done.err
    answers = [row["completion"].strip() for row in tiny.read_jsonl(output)]
    assert answers[:3] == [stock_answer(teacher, prompt, system) for prompt in PROMPTS[:3]]

    job = settings | {"dataset_path": output, "max_steps": 1, "eval_fraction": 0}
    assert loraworks.train(job, tmp_path / "student")["training_examples"] == len(PROMPTS)


@pytest.mark.parametrize(
    ("kind", "template", "more", "words"),
    [
        ("bert", None, [], "is an encoder"),
        ("llama", None, ["--set", "system_prompt=tea"], "system_prompt needs a chat template"),
        ("llama", None, ["--set", "top_labels=2"], "top_labels needs a head"),
    ],
)
def test_what_a_base_model_cannot_do_is_refused(command, prompts, tmp_path, kind, template, more, words):
    model = tiny.save_model(tmp_path / "model", kind, template)
    done = command("predict", model, prompts, "--output", tmp_path / "out.jsonl", *more)
    assert (done.status, words in " ".join(done.err.split())) == (2, True), done.err


def test_a_service_gives_the_same_file_and_keeps_teachers_inside_its_data_roots(
    command, llama, settings, prompts, tmp_path, tmp_path_factory
):
    short = ["--set", "max_new_tokens=6", "--set", "mixed_precision=no"]
    assert command("predict", llama, prompts, "--output", tmp_path / "here.jsonl", *short).status == 0
    with Service(
        tmp_path_factory.mktemp("home"), tmp_path_factory.getbasetemp(), spare_trainer=False
    ) as service:
        http, body = service.http, {"base_model": llama, "dataset_path": prompts}
        there = ["--output", tmp_path / "there.jsonl", "--service", "--url", service.url, "--json"]
        done = command("predict", llama, prompts, *there, *short)
        assert json.loads(done.out)["rows"] == len(PROMPTS)
        assert (tmp_path / "there.jsonl").read_bytes() == (tmp_path / "here.jsonl").read_bytes()
        assert [http.get(route).json()["data"] for route in ("/predictions", "/datasets")] == [[], []]

        first, again = (http.post("/predictions", json=body, headers={"Idempotency-Key": "k"}) for _ in "ab")
        name = first.json()["id"]
        assert name == again.json()["id"]
        refusal(
            http.post("/predictions", json=body | {"format": "chat"}, headers={"Idempotency-Key": "k"}), 409
        )
        refusal(http.get(f"/predictions/{name}/file"), 409)
        assert (len(http.get("/predictions").json()["data"]), http.get("/projects").json()["data"]) == (1, [])
        assert http.delete(f"/predictions/{name}").status_code == 204
        refusal(http.get(f"/predictions/{name}"), 404)

        unclear = tiny.write_jsonl(tmp_path / "unclear.jsonl", [{"a": "tea"}])
        assert (
            "prompt"
            in refusal(http.post("/predictions", json=body | {"dataset_path": unclear}), 422)["message"]
        )
        outside = str(tmp_path_factory.getbasetemp().parent / "not-in-the-roots")
        for route, sent, name in (
            ("/predictions", body, "base_model"),
            ("/projects", settings, "teacher_model"),
        ):
            error = refusal(http.post(route, json=sent | {name: outside}), 422)
            assert (error["param"], "outside the data roots" in error["message"]) == (name, True)
        error = refusal(http.post("/projects", json=settings | {"teacher_model": str(tmp_path)}), 422)
        assert error["param"] == "teacher_model"
