import gc
import json
import shutil
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import loraworks
from loraworks.errors import ConflictError, DoesNotFitError, InputError
from loraworks.fast import loss as fast_loss
from loraworks.hub.teacher import about_teacher
from loraworks.ipc.messages import JobRequest
from loraworks.ipc.progress import Stopped
from loraworks.run.reuse import reusable_in
from loraworks.run.training import run_training
from loraworks.spec.paths import DATA_CACHE_VARIABLE
from loraworks.tasks.text import teacher as teacher_pass
from loraworks.tasks.text import teacher_logits
from tests.support import tiny
from tests.support.stepping import assert_agrees, copy_into, ready
from tests.support.training import train_with

slow = pytest.mark.slow
ROWS = tiny.conversations(44)  # those of the `dataset` fixture
TOKENS = len(tiny.tokenizer())


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It soft-caps its logits, and its embedding is padded further than the student's."""
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), "gemma2", vocab_size=tiny.VOCABULARY + 8)


@pytest.fixture
def job(settings, teacher, tmp_path, monkeypatch):
    monkeypatch.setenv(DATA_CACHE_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr(teacher_logits, "_ENTRY_TOKENS", 300)
    monkeypatch.setattr(teacher_pass, "_MICRO_BATCH_TOKENS", 256)
    return settings | {"teacher_model": teacher}


@pytest.fixture
def loaded(monkeypatch):
    """A weak reference to each teacher that is loaded."""
    found, load = [], teacher_pass.load_base

    def watched(*arguments):
        found.append(weakref.ref(model := load(*arguments)))
        return model

    monkeypatch.setattr(teacher_pass, "load_base", watched)
    return found


def divergence(student, teacher, k, temperature):
    batch = tiny.reference_batch(AutoTokenizer.from_pretrained(teacher), ROWS)
    trained = batch.pop("labels")[:, 1:] != -100
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(teacher, attn_implementation="eager")(**batch).logits
    p = (logits[:, :-1, : tiny.VOCABULARY][trained].double() / temperature).softmax(1)
    q = (student(**batch).logits[:, :-1][trained].double() / temperature).softmax(1)
    top = p.topk(min(k, TOKENS)).indices
    p, q = (torch.cat([x.gather(1, top), 1 - x.gather(1, top).sum(1, keepdim=True)], 1) for x in (p, q))
    return temperature**2 * (p * (p.clamp(1e-30) / q.clamp(1e-30)).log()).sum(1).mean()


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({"teacher_top_k": 5, "distill_temperature": 2}, 200),
        pytest.param({"teacher_top_k": 1024}, 9999, marks=slow),
        pytest.param({"fast_path": False}, 1, marks=slow),
        pytest.param({"modules_to_save": ["lm_head"]}, 9999, marks=slow),
    ],
)
def test_loss_and_gradients_equal_plain_torch_whatever_the_split(job, monkeypatch, changes, tokens):
    monkeypatch.setitem(fast_loss._CHUNK_LOGITS, "cpu", 1)  # so that a chunk has 32 rows
    adapter = LoraConfig(
        r=4, lora_alpha=32, target_modules="all-linear", modules_to_save=changes.get("modules_to_save")
    )
    student = get_peft_model(AutoModelForCausalLM.from_pretrained(job["base_model"]), adapter)
    with ready(job | changes, tokens) as ours:
        ours.shake()
        parameters, step = copy_into(student, ours.task), ours.step()
    k, temperature = changes.get("teacher_top_k", 32), changes.get("distill_temperature", 1)
    assert_agrees(step, divergence(student, job["teacher_model"], k, temperature), parameters)


@slow
def test_the_teacher_is_run_once_and_leaves_memory_before_the_student_is_loaded(job, tmp_path, loaded):
    def check(now):
        if now.phase == "checking":
            gc.collect()
            assert [each() for each in loaded] == [None]

    report = train_with(job, tmp_path / "first", check)
    assert report["spec"]["objective"] == "distill"
    assert report["eval_loss_after"] < 0.9 * report["eval_loss_before"]
    assert list(report["provenance"]["teacher_model"]["weights"]) == ["model.safetensors"]

    loraworks.train(job | {"seed": 1, "rank": 2, "batch_size": 16, "max_steps": 3}, tmp_path / "second")
    assert len(loaded) == 1
    loraworks.train(job | {"distill_temperature": 2, "max_steps": 1}, tmp_path / "third")
    assert len(loaded) == 2


@slow
def test_a_student_with_a_smaller_embedding_does_not_get_anothers_logits(job, tmp_path):
    padded = tiny.save_model(tmp_path / "padded", vocab_size=tiny.VOCABULARY + 8)
    with ready(job) as alone:
        expected = alone.step().loss
    shutil.rmtree(tmp_path / "cache")
    with ready(job | {"base_model": padded}), ready(job) as second:
        assert second.step().loss == expected


@slow
def test_a_sweeps_kept_student_leaves_memory_if_the_teacher_must_run_again(job, tmp_path, monkeypatch):
    kept, sizes, load = reusable_in(str(tmp_path)).base, [], teacher_pass.load_base
    monkeypatch.setattr(teacher_pass, "load_base", lambda *a: (sizes.append(kept.size_bytes), load(*a))[1])
    for steps in (1, 2):  # the second trial has more examples
        spec = loraworks.Spec.parse(job | {"max_steps": steps})
        output = str(tmp_path / f"trial-{steps}")
        run_training(JobRequest(kind="train", spec=spec, output=output, options={"sweep": str(tmp_path)}))
        assert kept.size_bytes
    assert sizes == [0, 0]


@slow
def test_a_run_that_is_stopped_in_the_teachers_pass_and_later_ends_as_an_unbroken_one(job, tmp_path):
    def entries():
        return sorted((tmp_path / "cache/teachers").glob("v1-*"))

    def stop(order, when):
        with pytest.raises(Stopped) as stopped:
            train_with(job, tmp_path / "run", lambda now: order if when(now) else None, resume=True)
        assert stopped.value.request == order

    loraworks.train(job, tmp_path / "unbroken")
    count = len(entries())
    shutil.rmtree(tmp_path / "cache")
    for made, order in enumerate(("cancel", "pause"), 1):
        stop(order, lambda now, made=made: len(entries()) == made)
        assert len(entries()) == made < count
    stop("pause", lambda now: now.current_step == 3)
    entries()[0].write_bytes(b"damaged")
    entries()[1].unlink()
    loraworks.train(job, tmp_path / "run", resume=True)
    assert tiny.same_tensors(tiny.adapter(tmp_path / "run"), tiny.adapter(tmp_path / "unbroken"))


@slow
def test_a_run_does_not_go_on_with_another_teachers_weights(job, tmp_path):
    job = job | {"teacher_model": tiny.save_model(tmp_path / "teacher", "mistral")}
    loraworks.train(job | {"max_steps": 1}, tmp_path / "run")
    tiny.save_model(tmp_path / "teacher", "mistral", initializer_range=0.1)
    with pytest.raises(ConflictError, match=r"the weights of teacher_model .* have changed"):
        loraworks.train(job, tmp_path / "run", resume=True)


@slow
def test_a_plan_measures_the_teacher_and_fills_no_cache(job, tmp_path, loaded):
    plan = loraworks.plan(job | {"teacher_quantization": "8bit"})
    assert plan["fits"] and any("the teacher reads the data once" in note for note in plan["notes"])
    assert (len(loaded), list(tmp_path.glob("cache/teachers/*"))) == (1, [])


@slow
def test_a_teacher_that_does_not_fit_is_named_before_its_weights_are_read(job, tmp_path):
    shutil.copytree(job["teacher_model"], large := tmp_path / "large")
    config = json.loads((large / "config.json").read_text()) | {"hidden_size": 2**14}
    (large / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**21}))
    with pytest.raises(DoesNotFitError, match=r"to run its teacher.*teacher_quantization=4bit"):
        loraworks.train(job | {"teacher_model": large}, tmp_path / "run")
    small, too_large = (
        loraworks.plan(job | {"teacher_model": each, "device": "auto"}, device_memory="24GiB")
        for each in (job["teacher_model"], large)
    )
    assert (small["fits"], too_large["fits"]) == (True, False)
    assert "The model cannot be traced" not in str(small["notes"])
    assert too_large["peak_memory_bytes"] > 2 * 3 * 2**35 * 4


def with_another_token(folder):
    tiny.save_model(folder)
    (tokenizer := tiny.tokenizer()).add_tokens(["<new>"])
    tokenizer.save_pretrained(folder)


def with_pickled_weights(folder):
    tiny.save_model(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("save", "changes", "message"),
    [
        (with_another_token, {}, rf"teacher_model .* another vocabulary .* {TOKENS} is '<new>' against miss"),
        (lambda folder: tiny.save_model(folder, "bert"), {}, "teacher_model .* is not a decoder"),
        (lambda folder: tiny.save_model(folder, max_position_embeddings=16), {}, "max_seq_length=16"),
        (with_pickled_weights, {}, "teacher_model .*safetensors"),
        (lambda folder: None, {}, 'teacher_model ".*" (is neither a folder|has no config)'),
        (lambda folder: folder.mkdir(), {}, "teacher_model .* has no config.*`loraworks merge`"),
        (tiny.save_model, {"teacher_model_revision": "v1"}, "teacher_model_revision is for a model on the"),
        (lambda folder: None, {"objective": "sft"}, "teacher_model applies to objective=distill, not sft"),
        (lambda folder: None, {"objective": "distill", "teacher_model": None}, "teacher_model is missing"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused_by_name(job, tmp_path, loaded, save, changes, message):
    save(tmp_path / "teacher")
    with pytest.raises(InputError, match=message) as refused:
        loraworks.train(job | {"teacher_model": tmp_path / "teacher"} | changes, tmp_path / "run")
    assert refused.value.param.startswith("teacher_model")
    assert not loaded


def test_an_error_names_the_teachers_settings_and_leaves_its_path_alone():
    message = '{0}_model "/models/base_model/quantization" is gone. Set {0}_model_revision or {1}.'
    expected = message.format("teacher", "teacher_quantization")
    assert about_teacher(message.format("base", "quantization")) == expected
