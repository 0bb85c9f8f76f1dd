import random

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch.nn import functional
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import loraworks
from loraworks import DataError, SpecError
from tests.support import tiny
from tests.support.stepping import assert_agrees, copy_into, ready

MOODS, TOPICS = ["calm", "cross", "glad"], ["dog", "pier", "tea"]
HEADS = [
    {"name": "mood", "kind": "classification", "column": "mood", "weight": 0.5},
    {"name": "topics", "kind": "multi_label", "column": "topics", "weight": 2},
    {"name": "score", "kind": "regression", "column": "score", "weight": 0.3},
    {"name": "thought", "kind": "vector", "column": "thought"},
]
TAGS = {"name": "tags", "kind": "classification", "column": "tags", "level": "token"}


def labelled(rows):
    """Each head lacks its label in some row."""
    rng = random.Random(0)
    for number, row in enumerate(rows):
        labels = {
            "mood": MOODS[number % 3],
            "topics": rng.sample(TOPICS, number % 4),
            "score": rng.random(),
            "thought": [rng.random() for _ in range(5)],
        }
        yield row | {name: label for index, (name, label) in enumerate(labels.items()) if index + 4 != number}


def head_losses(features, rows, heads):
    """By head, in plain torch."""

    def scores(name):
        has = [index for index, row in enumerate(rows) if name in row]
        found = functional.linear(features[has], heads[f"heads.{name}.weight"], heads[f"heads.{name}.bias"])
        return found, [rows[index][name] for index in has]

    (mood, moods), (topic, topics), (score, numbers), (thought, vectors) = (scores(h["name"]) for h in HEADS)
    hot = torch.tensor([[float(name in each) for name in TOPICS] for each in topics])
    moods = torch.tensor([MOODS.index(each) for each in moods])
    return {
        "loss/mood": functional.cross_entropy(mood, moods),
        "loss/topics": functional.binary_cross_entropy_with_logits(topic, hot),
        "loss/score": functional.mse_loss(score[:, 0], torch.tensor(numbers)),
        "loss/thought": functional.mse_loss(thought, torch.tensor(vectors)),
        "accuracy/mood": (mood.argmax(1) == moods).float().mean(),
        "f1/topics": 2 * (hot * (topic > 0)).sum() / (hot.sum() + (topic > 0).sum()),
        "mae/score": functional.l1_loss(score[:, 0], torch.tensor(numbers)),
    }


def weighted(found):
    return sum(head.get("weight", 1) * found[f"loss/{head['name']}"] for head in HEADS)


def stepped(job, reference, **options):
    with ready(job, **options) as ours:
        ours.shake()
        heads = {
            n: p.detach().clone().requires_grad_()
            for n, p in ours.task.parameters.items()
            if n.startswith("heads.")
        }
        return copy_into(reference, ours.task) | heads, ours.step(), ours.fast


def with_lora(model, **changes):
    return get_peft_model(model, LoraConfig(r=4, lora_alpha=32, target_modules="all-linear", **changes))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("bert"), "bert")


@pytest.mark.parametrize(
    ("fast_path", "next_token", "tokens"), [(True, 1, 64), (True, 0, 9999), (False, 0.7, 128), (False, 0, 1)]
)
def test_heads_on_a_decoder_equal_plain_torch(settings, tmp_path, fast_path, next_token, tokens):
    rows = list(labelled(tiny.conversations(9)))
    job = settings | {"dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "heads": HEADS}
    reference = with_lora(AutoModelForCausalLM.from_pretrained(job["base_model"]))
    parameters, step, fast = stepped(
        job | {"fast_path": fast_path, "next_token_weight": next_token}, reference, tokens=tokens
    )

    batch = tiny.reference_batch(AutoTokenizer.from_pretrained(job["base_model"]), rows)
    output = reference(**batch, output_hidden_states=True)
    before_answer = (batch["labels"] != -100).int().argmax(1) - 1
    found = head_losses(output.hidden_states[-1][range(len(rows)), before_answer], rows, parameters)
    assert_agrees(step, weighted(found) + next_token * output.loss, parameters)
    assert {name: step.metrics[name] for name in found} == pytest.approx(
        {n: v.item() for n, v in found.items()}, 1e-4
    )
    assert ("loss/next_token" in step.metrics, fast.used) == (bool(next_token), fast_path)
    of_heads = torch.nn.utils.get_total_norm(
        [p.grad for n, p in parameters.items() if n.startswith("heads.")]
    )
    assert step.metrics["grad_norm/heads"] == pytest.approx(of_heads.item(), 1e-4)


def test_heads_on_an_encoder_equal_plain_torch_for_words_too(settings, bert, tmp_path):
    rng, tokenizer = random.Random(1), AutoTokenizer.from_pretrained(bert)
    rows = list(labelled({"text": tiny.sentence(rng, 2, 40)} for _ in range(12)))
    for row in rows[1:]:
        row["tags"] = [None, *(("long" if len(word) > 3 else "short") for word in row["text"].split()[1:])]
    job = settings | {"base_model": bert, "dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows)}
    reference = with_lora(AutoModel.from_pretrained(bert), exclude_modules=["pooler.dense"])
    parameters, step, fast = stepped(job | {"heads": [*HEADS, TAGS]}, reference, tokens=9999, checkpointed=2)

    batch = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    hidden, mask = (
        reference(batch["input_ids"], batch["attention_mask"]).last_hidden_state,
        batch["attention_mask"][..., None],
    )
    features, tags = [], []
    for index, row in enumerate(rows[1:], 1):
        words = row["text"].split()
        for count in range(2, len(words) + 1):
            features.append(hidden[index, batch.char_to_token(index, len(" ".join(words[:count])) - 1)])
            tags.append(["long", "short"].index(row["tags"][count - 1]))
    scores = functional.linear(
        torch.stack(features), parameters["heads.tags.weight"], parameters["heads.tags.bias"]
    )
    found = head_losses((hidden * mask).sum(1) / mask.sum(1), rows, parameters)
    assert_agrees(step, weighted(found) + functional.cross_entropy(scores, torch.tensor(tags)), parameters)
    assert fast.parts == ["fused_layers", "packing"]


def test_a_head_learns_and_loads_back_with_its_label_names(settings, tmp_path):
    rows = [
        {"question": f"{word} {mood}", "answer": "yes", "mood": mood} for word in tiny.WORDS for mood in MOODS
    ]
    job = settings | {"dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "heads": HEADS[:1]}
    report = loraworks.train(
        job | {"max_steps": 30, "system_prompt": "tea", "heads_learning_rate": 0.03}, tmp_path / "run"
    )
    assert report["held_out_before"]["accuracy/mood"] < report["held_out_after"]["accuracy/mood"] == 1
    trained = loraworks.load(tmp_path / "run")
    assert trained.labels == {"mood": MOODS}
    asked = ["the deck is far off cross", [{"role": "user", "content": "dog glad"}], "bun calm"]
    assert trained.predict(asked)[1:] == [{"mood": "glad"}, {"mood": "calm"}]

    stock = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(job["base_model"]), tmp_path / "run/adapter"
    )
    messages = [{"role": "system", "content": "tea"}, {"role": "user", "content": asked[0]}]
    ids = trained.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    last, heads = (
        stock(**ids, output_hidden_states=True).hidden_states[-1][0, -1],
        load_file(tmp_path / "run/adapter/heads.safetensors"),
    )
    assert trained.predict(asked)[0] == {
        "mood": MOODS[(heads["mood.weight"] @ last + heads["mood.bias"]).argmax()]
    }

    further = loraworks.train(
        job | {"initial_adapter": tmp_path / "run", "system_prompt": "tea", "max_steps": 1},
        tmp_path / "further",
    )
    assert further["held_out_before"] == pytest.approx(report["held_out_after"], 1e-4)


def test_labels_are_read_as_tables_have_them(settings, bert, tmp_path):
    (tmp_path / "a.tsv").write_text(
        'the dog\t0,2\tO B\t1.0\ntea\t1\tB\t\nat the pier\t\t["O", null, "B"]\t0\n'
    )
    heads = [HEADS[1] | {"column": 2, "labels": TOPICS}, TAGS | {"column": 3}, HEADS[0] | {"column": 4}]
    job = {"base_model": bert, "dataset_path": tmp_path / "a.tsv", "columns": {"text": 1}, "heads": heads}
    loraworks.train(
        settings | job | {"max_steps": 40, "heads_learning_rate": 0.1, "max_seq_length": 9}, tmp_path / "run"
    )
    trained = loraworks.load(tmp_path / "run")
    assert trained.predict(["the dog"]) == [{"topics": ["dog", "tea"], "tags": ["O", "B"], "mood": "1"}]


@pytest.mark.parametrize(
    ("rows", "held_out", "head", "words"),
    [
        (
            [{"text": "a", "feeling": "x"}],
            None,
            HEADS[0],
            r'head mood learns the column "mood".*"text", "feeling"',
        ),
        ([{"text": "a", "mood": "x"}], None, HEADS[0], 'only the label "x"'),
        (
            [{"text": "a", "mood": "calm"}, {"text": "b", "mood": "glad"}],
            [{"text": "c", "mood": "gladd"}],
            HEADS[0],
            r'held.jsonl has the label "gladd" for the head mood, which the training data never has',
        ),
        (
            [{"text": "a", "mood": "sad"}],
            None,
            HEADS[0] | {"labels": MOODS},
            r'a.jsonl line 1: "mood".* is "sad"',
        ),
        ([{"text": "a", "mood": 0}], None, HEADS[0] | {"labels": ["1", "2"]}, 'is "0", not one of'),
        ([{"text": "a", "score": "high"}], None, HEADS[2], 'finite numbers, but has "high"'),
        (
            [{"text": "a", "thought": [1, 2]}, {"text": "b", "thought": [1]}],
            None,
            HEADS[3],
            "line 2.* 1 numbers, where 2",
        ),
        ([{"text": "a b", "tags": ["x"]}], None, TAGS, "1 labels for 2 words"),
        (
            [{"prompt": "a", "chosen": "b", "rejected": "c", "score": 1}],
            None,
            HEADS[2],
            "together with heads",
        ),
    ],
)
@pytest.mark.parametrize("next_token", ["auto", 0])
def test_bad_labels_are_refused_before_training(settings, tmp_path, rows, held_out, head, words, next_token):
    job = {
        "dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows),
        "heads": [head],
        "next_token_weight": next_token,
    }
    job |= {"eval_dataset_path": tiny.write_jsonl(tmp_path / "held.jsonl", held_out)} if held_out else {}
    with pytest.raises(DataError, match=words):
        loraworks.train(settings | job, tmp_path / "run")


def test_a_held_out_label_that_training_lacks_counts_as_wrong_and_has_no_loss(settings, bert, tmp_path):
    rows = [{"text": f"{word} {mood}", "mood": mood} for word in tiny.WORDS[:6] for mood in MOODS]
    job = {"base_model": bert, "heads": HEADS[:1], "max_steps": 1, "fast_path": False}
    job = settings | job | {"dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows)}
    known, unseen = (
        loraworks.train(
            job | {"eval_dataset_path": tiny.write_jsonl(tmp_path / f"{n}.jsonl", held)}, tmp_path / n
        )
        for n, held in (("known", rows[:3]), ("unseen", [*rows[:3], {"text": "tea glad", "mood": "gladd"}]))
    )
    assert unseen["eval_loss_after"] == pytest.approx(known["eval_loss_after"], 1e-4)
    assert unseen["held_out_after"]["accuracy/mood"] == known["held_out_after"]["accuracy/mood"] * 3 / 4 > 0
    assert 'unseen.jsonl has the label "gladd" for the head mood' in " ".join(unseen["notes"])
    assert loraworks.load(tmp_path / "unseen").labels == {"mood": MOODS}


def test_a_rate_for_heads_is_refused_on_a_decoder_that_has_none(settings, tmp_path):
    with pytest.raises(SpecError, match="heads_learning_rate has no effect without heads"):
        loraworks.train(settings | {"heads_learning_rate": 0.1}, tmp_path)


def test_labels_that_differ_only_in_spelling_are_pointed_out(settings, tmp_path):
    rows = [
        {"text": f"the {word}", "mood": mood}
        for word, mood in zip(TOPICS, ["calm", "glad", "Glad."], strict=True)
    ]
    job = {"dataset_path": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "heads": HEADS[:1], "max_steps": 1}
    assert '"Glad." and "glad" as different' in " ".join(
        loraworks.train(settings | job, tmp_path / "run")["notes"]
    )


def test_an_encoder_needs_heads_and_texts(settings, bert, tmp_path):
    with pytest.raises(SpecError, match="is an encoder, predicts no next token"):
        loraworks.train(settings | {"base_model": bert}, tmp_path)
    with pytest.raises(DataError, match=r"line 1 is a conversation.*columns\.text"):
        loraworks.train(settings | {"base_model": bert, "heads": HEADS}, tmp_path)
