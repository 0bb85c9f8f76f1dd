"""Pictures through a real service, which has a stand-in for vLLM that must never get one."""

import base64
import csv
import json
import zipfile
from types import SimpleNamespace

import openai
import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, GenerationConfig

import loraworks
from tests.chat.stock import user
from tests.support import tiny, vision
from tests.support.service import Service, eventually, refusal
from tests.support.vllm import KEY, Vllm

pytestmark = pytest.mark.serving

SETTINGS = {"device": "cpu", "mixed_precision": "no", "rank": 4, "max_steps": 3, "learning_rate": 0.02}
SETTINGS |= {"max_image_pixels": 256, "fast_path": False}
QUESTION = {"type": "text", "text": "the ferry"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home, files = tmp_path_factory.mktemp("api"), tmp_path_factory.mktemp("files")
    base = vision.save_checkpoint(tmp_path_factory.mktemp("base"), "idefics3")
    with Vllm(base) as vllm, Service(home, base, vllm_url=vllm.url, vllm_api_key=KEY) as service:
        client = loraworks.Client(service.url)
        official = openai.OpenAI(base_url=f"{service.url}/v1", api_key="a", _strict_response_validation=True)
        tiny.write_jsonl(rows := files / "rows.jsonl", vision.conversations())
        file = official.files.create(file=rows, purpose="fine-tune")
        job = official.fine_tuning.jobs.create(model=base, training_file=file.id, extra_body=SETTINGS)
        client.wait(job.id)
        model = official.fine_tuning.jobs.retrieve(job.id).fine_tuned_model
        adapter = service.output(job.id) / "adapter"
        yield SimpleNamespace(**locals())


@pytest.fixture(scope="module")
def forms(served):
    """A folder with a table and its pictures, and a zip of it."""
    (folder := served.files / "forms").mkdir()
    rows = [(f"{n}.png", "the ferry", ("pier", "bell")[n % 2], "ab"[n % 2]) for n in range(4)]
    with (folder / "table.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("image", "question", "answer", "kind"), *rows])
    for n in range(4):
        vision.picture(n).save(folder / f"{n}.png")
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w") as archive:
        for file in folder.iterdir():
            archive.write(file, f"forms/{file.name}")
    return folder


@torch.no_grad()
def greedy(folder, seed, adapter=None, processor=None):
    """What stock transformers and PEFT answer about a picture."""
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), processor or adapter or folder
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    stops = GenerationConfig.from_pretrained(processor).eos_token_id
    processor = AutoProcessor.from_pretrained(processor)
    inputs = vision.model_inputs(processor, about(seed), prompt=True)
    ids = model.generate(**inputs, max_new_tokens=8, do_sample=False, eos_token_id=stops)[0]
    return processor.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def about(seed, **options):
    part = vision.part(vision.picture(seed))
    return user([part | {"image_url": part["image_url"] | options}, QUESTION])


def of_file(content):
    url = f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def cached_files(served):
    return {file for kind in ("tokens", "towers") for file in served.home.glob(f"cache/**/{kind}/**/*")}


def ask(served, messages, **options):
    asked = {"model": served.model, "messages": messages, "temperature": 0, "max_tokens": 8}
    return served.official.chat.completions.create(**asked | options)


def test_a_job_made_by_openais_client_answers_about_a_picture_as_stock_transformers_does(served):
    answers = [ask(served, about(seed, detail="low")).choices[0].message.content.strip() for seed in (0, 3)]
    assert answers == [greedy(served.base, seed, served.adapter) for seed in (0, 3)]
    assert answers[0] != answers[1]
    chunks = ask(served, about(0), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).strip() == answers[0]
    assert ask(served, about(0), model=served.base).choices[0].message.content.strip() == greedy(
        served.base, 0
    )
    assert not served.vllm.chats
    assert "not by vLLM. The chat has pictures" in (served.home / "serve.log").read_text()


def test_the_client_and_the_command_take_a_picture_file(served, forms, command):
    expected, file = greedy(served.base, 3, served.adapter), forms / "3.png"
    options = {"images": [file], "temperature": 0, "max_tokens": 8}
    assert served.client.chat(served.model, "the ferry", **options).strip() == expected
    flags = ("--image", file, "--max-tokens", 8, "--json", "--url", served.service.url)
    assert command("chat", served.model, "the ferry", *flags).lines()[0]["content"].strip() == expected
    with pytest.raises(loraworks.LoraworksError, match="Cannot read the picture missing"):
        served.client.chat(served.model, "the ferry", images="missing.png")


def test_a_phones_photograph_is_answered(served):
    photograph = vision.encoded(vision.picture(0, (4032, 3024)), "JPEG", quality=90)
    assert len(photograph) > 8 * 2**20
    assert ask(served, user([of_file(photograph), QUESTION])).usage.completion_tokens


def test_a_bad_picture_is_refused_with_its_place(served):
    huge = of_file(vision.encoded(Image.new("1", (11_000, 11_000))))
    for messages, param, words in [
        (about(0, url=f"{served.vllm.url}/a.png"), "messages.0.content.0.image_url.url", "never fetched"),
        (about(0, url=f"file://{served.base}/a.png"), "messages.0.content.0.image_url.url", "a data URL"),
        ([about(0)[0] | {"role": "system"}, *about(0)], "messages.0.content.0", "only a user's turn"),
        (user([of_file(b"no picture")]), "messages", "picture 1 cannot be used: it is not a JPEG"),
        (user([vision.part(vision.picture(0))] * 65), "messages", "limit of 64 pictures"),
        (user([huge] * 2), "messages", "242,000,000 pixels in all"),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            ask(served, messages)
        assert refused.value.param == param
        assert words in refused.value.body["message"]


def test_only_pictures_may_make_a_request_large(served):
    url = f"{served.service.url}/v1/chat/completions"
    for messages, words in [
        (user("a" * 3 * 2**20) * 2, "does not count the data URLs"),
        (user([of_file(bytes(25 * 2**20))]), "Scale its pictures down"),
    ]:
        answer = served.service.http.post(url, json={"model": served.model, "messages": messages})
        assert words in refusal(answer, 413)["message"]


def test_a_zip_is_trained_on_evaluated_predicted_and_merged_and_then_leaves_no_copy(served, forms, tmp_path):
    client, archive = served.client, forms.with_suffix(".zip")
    upload, caches = client.upload(archive), cached_files(served)
    settings = SETTINGS | {
        "train_vision": "projector",
        "heads": [{"name": "kind", "kind": "classification", "column": "kind"}],
    }
    settings["evaluations"] = [{"kind": "exact_match", "id": upload, "name": "exam", "max_new_tokens": 8}]
    project = client.start(client.create(settings, base_model=served.base, dataset_id=upload))
    client.wait(project)
    assert len(list(client.evaluation_rows(project, "exam"))) == 4
    adapter = served.service.output(project.id) / "adapter"
    expected = [greedy(served.base, seed, adapter) for seed in range(4)]

    client.predict_file(project, archive, tmp_path / "a.jsonl", generate=True, max_new_tokens=8)
    rows = tiny.read_jsonl(tmp_path / "a.jsonl")
    assert [row["completion"].strip() for row in rows] == expected

    inputs = [about(0), about(1)]
    found = [each["kind"]["probability"] for each in client.predict(project, inputs)]
    stock = loraworks.load(adapter, device="cpu").predict(inputs, probabilities=True)
    assert found == pytest.approx([each["kind"]["probability"] for each in stock])
    assert found[0] != found[1]
    large = user([vision.part(vision.picture(0, (600, 600))), QUESTION])
    assert client.predict(project, [large])[0]["kind"]["label"] in ("a", "b")
    with pytest.raises(loraworks.LoraworksError, match="does not count the data URLs"):
        client.predict(
            project, [user([{"type": "json", "url": vision.data_url(vision.picture(0, (600, 600)))}])]
        )
    with pytest.raises(loraworks.DataError, match="Input 1: picture 1 is a web address"):
        client.predict(project, [about(0, url=f"{served.vllm.url}/a.png")])

    ask(served, user("the ferry"), model=project.id)
    assert not served.vllm.adapters

    job = client.request("POST", f"/projects/{project.id}/merges", json={})
    eventually(lambda: client.request("GET", f"/projects/{project.id}/jobs/{job['id']}")["completed_at"])
    client.download(project, tmp_path, f"{job['id']}/merged")
    assert greedy(merged := tmp_path / job["id"] / "merged", 0) == expected[0]
    assert "image-text-to-text" in (merged / "README.md").read_text()

    made = cached_files(served) - caches
    assert {"towers", "pictures.bin"} <= {part for file in made for part in file.parts}
    client.request("DELETE", f"/datasets/{upload}")
    eventually(lambda: not any(file.exists() for file in made), 30)


def test_a_base_model_answers_a_zip_at_the_size_that_is_asked_for(served, forms, tmp_path, command):
    flags = ["--service", "--url", served.service.url, "--output", tmp_path / "a.jsonl", "--device", "cpu"]
    for setting in ("max_image_pixels=256", "max_new_tokens=8", "mixed_precision=no"):
        flags += ["--set", setting]
    assert not (done := command("predict", served.base, forms.with_suffix(".zip"), *flags)).status, done.err
    found = [row["completion"].strip() for row in tiny.read_jsonl(tmp_path / "a.jsonl")]
    assert found == [greedy(served.base, seed, processor=served.adapter) for seed in range(4)]
    assert found != [greedy(served.base, seed) for seed in range(4)]


@pytest.mark.parametrize("name", ["", "table.csv"])
def test_pictures_that_stay_on_this_machine_are_asked_for_as_a_zip(served, forms, tmp_path, command, name):
    job = SETTINGS | {
        "base_model": served.base,
        "dataset_path": str(forms / name),
        "ignore_columns": ["kind"],
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    for arguments in [
        ("submit", tmp_path / "job.yaml"),
        ("predict", served.job.id, forms / name, "--output", tmp_path / "a.csv"),
    ]:
        refused = command(*arguments, "--url", served.service.url)
        assert refused.status
        assert "zip" in refused.err
