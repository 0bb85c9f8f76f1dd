"""Each family of vision-language models, against its own processor, transformers and PEFT."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from loraworks import Spec
from loraworks.data.prepare import prepare
from loraworks.data.records.prediction_inputs import input_record
from loraworks.data.tokens.tokenizing import RecordTokenizer
from loraworks.generation.generator import Generator
from loraworks.generation.requests import TokenRequest
from loraworks.hub.vocabulary import load_vocabulary
from tests.support import families, stepping, vision

pytestmark = pytest.mark.parametrize("family", vision.FAMILIES)

PROJECTORS = ("connector", "multi_modal_projector", "merger")


def stock(job, family):
    return families.published_class(family).from_pretrained(job["base_model"]).eval()


def reference(settings, family):
    """PEFT's adapter on every linear layer of the language model, and of what `train_vision` adds."""
    base, wanted = stock(settings, family), settings.get("train_vision")

    def is_adapted(name):
        if ".language_model." in name or ".text_model." in name:
            return True
        return any(each in name for each in PROJECTORS) if wanted == "projector" else wanted

    names = [n for n, m in base.named_modules() if isinstance(m, torch.nn.Linear) and n != "lm_head"]
    matrices = ["mm_input_projection_weight"] if family == "gemma3" and wanted else None
    config = LoraConfig(
        r=4, lora_alpha=32, target_modules=[*filter(is_adapted, names)], target_parameters=matrices
    )
    return get_peft_model(base, config).eval()


def test_ids_and_labels_are_the_processors_own(job, family):
    spec, made = Spec.parse(job(family, eval_fraction=0)), vision.processor(family)
    vocabulary = load_vocabulary(spec.base_model)
    for _ in ("made", "from the cache"):
        data = prepare(spec, vocabulary, {})
        for number, row in enumerate(vision.conversations()):
            example, theirs = data.example(number), vision.labelled(made, row)
            ids = np.where(example.ids < 0, vocabulary.config.image_token_id, example.ids)
            assert ids.tolist() == theirs["input_ids"][0].tolist()
            assert example.labels.tolist() == theirs["labels"][0].tolist()
    assert data.parts[0].from_cache


@pytest.mark.parametrize(
    ("train_vision", "fast_path"), [(False, True), (False, False), ("projector", True), (True, True)]
)
def test_loss_and_gradients_are_those_of_transformers_and_peft(job, family, train_vision, fast_path):
    settings = job(family, train_vision=train_vision, fast_path=fast_path)
    with stepping.ready(settings, tokens=10**5) as ours:
        assert not fast_path or "prefix_sharing" in ours.fast.parts
        ours.shake()
        parameters = stepping.copy_into(model := reference(settings, family), ours.task)
        loss = vision.mean_loss(model, vision.processor(family), vision.conversations())
        stepping.assert_agrees(ours.step(), loss, parameters, tolerance=1e-3)


def test_swapping_two_rows_pictures_changes_the_loss(job, family):
    def loss(seeds):
        pictures = [vision.picture(seed, (24, 24)) for seed in seeds]
        rows = [
            vision.chat([each, "what"], answer) for each, answer in zip(pictures, ("yes", "no"), strict=True)
        ]
        with stepping.ready(job(family, rows), tokens=10**5) as ours:
            return ours.step().loss, vision.mean_loss(
                stock(job(family), family), vision.processor(family), rows
            ).item()

    (one, expected), (other, swapped) = loss([1, 2]), loss([2, 1])
    assert (one, other) == pytest.approx((expected, swapped), rel=1e-5)
    assert abs(one - other) > 1e-3


@pytest.mark.parametrize("mode", ["together", "in small parts", "alone", "without padding"])
def test_greedy_answers_are_those_of_generate(job, family, mode):
    spec, made = Spec.parse(job(family)), vision.processor(family)
    model, tokenizer = stock(job(family), family), RecordTokenizer(spec, load_vocabulary(spec.base_model))
    rows = [row["messages"] for row in vision.conversations()] * 2  # the second time from the prefix cache
    prompts = [tokenizer.prompt(input_record(row, spec, True).prompt_turns(), True) for row in rows]
    generator = Generator(model.device, max_answers=6 if mode != "alone" else 1)
    if mode == "in small parts":
        generator._scheduler._full_prompt_tokens = 1
    requests = {TokenRequest(model, ids, 5, pictures=pictures): [] for ids, pictures in prompts}
    for request in requests:
        generator.add(request)
    for answer in generator._scheduler._waiting:
        answer.runs_alone = mode == "without padding"
    for event in generator.run([]):
        requests[event.request].append(event.token)

    theirs = copy.deepcopy(model)
    for row, answer in zip(rows[:6], list(requests.values())[:6], strict=True):
        inputs = vision.model_inputs(made, row[:-1], prompt=True)
        assert (
            answer
            == theirs.generate(**inputs, min_new_tokens=5, max_new_tokens=5, do_sample=False)[0, -5:].tolist()
        )
    assert list(requests.values())[:6] == list(requests.values())[6:]


def test_two_models_in_one_batch_each_see_a_picture_at_their_own_size(job, family):
    base, row = stock(job(family), family), vision.chat([vision.picture(0, (32, 32)), "what"], "yes")
    requests = []
    for limit in (None, 256):
        spec = Spec.parse(job(family, max_image_pixels=limit))
        tokenizer = RecordTokenizer(spec, load_vocabulary(spec.base_model))
        ids, pictures = tokenizer.prompt(input_record(row["messages"], spec, True).prompt_turns(), True)
        requests.append(TokenRequest(copy.deepcopy(base), ids, 1, top_logprobs=0, pictures=pictures))

    def logprobs(together):
        generator = Generator(base.device, retries=False)
        for request in together:
            generator.share_base(request.model, base)
        found = {event.request: event.logprob for event in generator.run(together)}
        return [found[request] for request in together]

    alone = [logprobs([request])[0] for request in requests]
    assert logprobs(requests) == pytest.approx(alone, abs=1e-4)
    assert logprobs(requests[::-1]) == pytest.approx(alone[::-1], abs=1e-4)
