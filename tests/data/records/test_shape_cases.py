"""Small model-written files in the layouts of other trainers and vendors, each with its right result."""

import json
from pathlib import Path

import pytest

import loraworks
from loraworks.data.images.prepare import prepare_images
from tests.data.samples import read, trained_texts, turns, whole_text
from tests.support import templates, tiny, trl_templates

CASES = Path(__file__).parents[2] / "cases" / "shapes"
QUESTION, ANSWER, RUDE = "When is the pool open?", "From seven until six.", "Go away."
PLAIN, BRIEF = turns(QUESTION, ANSWER), turns(QUESTION, ANSWER, system="Be brief.")
NOTICE = turns(f"Notice: {ANSWER}\n\n{QUESTION}", ANSWER)
PREFERENCE = {"messages": PLAIN[:1], "chosen": PLAIN[1:], "rejected": turns(QUESTION, RUDE)[1:]}
CALL = '<tool_call>\n{{"name": "lane_free", "arguments": {{"lane": {}}}}}\n</tool_call>'.format


@pytest.mark.parametrize(
    ("name", "first"),
    [
        ("gemini.jsonl", {"messages": BRIEF}),
        ("bedrock.jsonl", {"messages": BRIEF}),
        ("turn_pairs.jsonl", {"messages": BRIEF}),
        ("typed_value_parts.jsonl", {"messages": PLAIN}),
        ("pandas_messages.csv", {"messages": PLAIN}),
        ("alpaca_with_text.jsonl", {"messages": PLAIN}),
        ("chatgpt_export.json", {"messages": PLAIN}),
        ("pair_rendered.jsonl", {"messages": PLAIN}),
        ("squad_flat.jsonl", {"messages": NOTICE}),
        ("squad_nested.json", {"messages": NOTICE}),
        ("rejected_response.jsonl", PREFERENCE),
        ("dpo_lists.csv", PREFERENCE),
        ("dpo_different_prompts.jsonl", PREFERENCE),
        (
            "passage_question.jsonl",
            {"messages": turns("The pool shuts on Mondays.\n\nis the pool open on monday", "false")},
        ),
        (
            "question_choices.jsonl",
            {
                "messages": turns(
                    "Which is the deepest?\n\nA. the diving pool\nB. the paddling pool", "A. the diving pool"
                )
            },
        ),
        ("template_kwargs.jsonl", {"messages": PLAIN, "chat_template_kwargs": {"enable_thinking": False}}),
    ],
)
def test_it_is_read_with_no_setting(name, first):
    records, stats = read(CASES / name)
    assert records[0] == first
    assert len(records) == stats.rows > 1


@pytest.mark.parametrize(
    ("name", "trained"),
    [
        ("turn_loss.jsonl", [ANSWER]),
        ("turn_loss_weight.jsonl", [ANSWER]),
        ("pair_rendered.jsonl", [ANSWER]),
        ("call_input_key.jsonl", [CALL(2)]),
        ("xlam.jsonl", [CALL(2)]),
        ("parallel_calls.jsonl", [f"{CALL(2)}\n{CALL(9)}"]),
        ("hermes.jsonl", [CALL(2), "It is free."]),
        ("anthropic_tools.jsonl", [CALL(2), "It is free."]),
        ("swift_tool_call.jsonl", [CALL(2), "It is free."]),
    ],
)
def test_the_right_tokens_are_trained_and_nothing_is_rendered_twice(command, llama, name, trained):
    line = command("data", CASES / name, "--model", llama, "--jsonl").lines()[0]
    assert trained_texts(line) == [f"{text}<|im_end|>" for text in trained]
    text = whole_text(line)
    assert text.count("<|im_start|>") == text.count("<|im_end|>") <= len(line["messages"]) + ("tools" in line)
    assert text.count("Is a lane free?") == ("tools" in line)
    assert text.count("<tool_response>") == ("It is free." in trained)


def test_a_template_that_writes_one_call_of_two_is_refused(command, tmp_path):
    tiny.config().save_pretrained(tmp_path)
    trl_templates.tokenizer("gptoss").save_pretrained(tmp_path)
    done = command("data", CASES / "parallel_calls.jsonl", "--model", tmp_path)
    assert done.status == 2
    assert "tool call 2" in " ".join(done.err.split())


def test_a_rows_arguments_reach_the_template(command, tmp_path):
    tiny.config().save_pretrained(tmp_path)
    (tokenizer := trl_templates.tokenizer("qwen3_5_think")).save_pretrained(tmp_path)
    line = command("data", CASES / "template_kwargs.jsonl", "--model", tmp_path, "--jsonl").lines()[0]
    context = [token for token, label in zip(line["input_ids"], line["labels"], strict=True) if label == -100]
    assert (
        tokenizer.decode(context).rstrip()
        == tokenizer.apply_chat_template(
            PLAIN[:1], add_generation_prompt=True, enable_thinking=False, tokenize=False
        ).rstrip()
    )


def test_arguments_under_other_keys_are_kept():
    calls = [record["messages"][1]["tool_calls"] for record in read(CASES / "call_input_key.jsonl")[0]]
    assert [call["function"]["arguments"] for (call,) in calls] == [{"lane": 2}, {"lane": 3}]


def test_only_the_tokens_marked_1_are_trained():
    for row, record in zip(
        tiny.read_jsonl(CASES / "completion_mask.jsonl"),
        read(CASES / "completion_mask.jsonl")[0],
        strict=True,
    ):
        assert record["labels"] == [-100] * 6 + row["input_ids"][6:]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("images_column.jsonl", ["line 1", "pictures", "missing", "ignore_columns=[images]"]),
        ("oasst_flat.jsonl", ["OpenAssistant", "parent_id"]),
        ("dpo_same.jsonl", ["nothing left", "chosen and rejected are equal: 3"]),
        ("dpo_rejected_user.jsonl", ["line 1", '"rejected" has no assistant turn']),
    ],
)
def test_it_is_refused_with_the_cause(command, llama, name, words):
    done = command("data", CASES / name, "--model", llama, "--jsonl")
    assert (done.status, done.out) == (2, "")
    assert [word for word in [name, *words] if word not in " ".join(done.err.split())] == []


def test_a_true_or_false_label_is_kept_with_its_answer():
    assert [record["label"] for record in read(CASES / "kto_pairs.jsonl")[0]] == [True, False]


def test_the_chosen_transcript_is_trained():
    markers = {"user_marker": "Human:", "assistant_marker": "Assistant:"}
    records, _ = read(CASES / "hh.jsonl", columns={"completion": "chosen"}, **markers)
    assert records[0] == {"messages": turns("Hello.", "Hello!", QUESTION, ANSWER)}


def test_another_models_markers_are_pointed_out(command, llama, tmp_path):
    def notes(model):
        done = command("data", CASES / "text_inst.jsonl", "--model", model, "--json")
        return " ".join(json.loads(done.out)["notes"])

    assert "[INST] is another model's marker" in notes(llama)
    own = notes(tiny.save_model(tmp_path, template=templates.MISTRAL))
    assert "prompts included" in own
    assert "another model" not in own


def test_new_tokens_with_an_adapter_on_the_embedding_is_refused_in_our_names(settings, tmp_path):
    job = settings | {
        "dataset_path": str(CASES / "new_token.jsonl"),
        "new_tokens": ["<POOL>"],
        "max_steps": 1,
    }
    with pytest.raises(
        loraworks.SpecError, match=r"target_modules has embed_tokens.*new_tokens.*modules_to_save"
    ):
        loraworks.train(job | {"target_modules": ["q_proj", "embed_tokens"]}, tmp_path / "refused")
    loraworks.train(
        job | {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}, tmp_path / "out"
    )
    assert len(tiny.losses(tmp_path / "out")) == 1


def test_stray_quotes_in_a_tsv_file_join_no_rows():
    records, _ = read(CASES / "quotes_merge_qa.tsv")
    answers = [record["messages"][1]["content"] for record in records]
    assert answers == ['"No running', "Two metres", 'It is 12"', "On Sundays"]


def test_a_row_with_an_extra_comma_is_a_bad_row():
    with pytest.raises(loraworks.DataError, match=r"extra_comma\.csv line 2: "):
        read(CASES / "extra_comma.csv", columns={"prompt": 1, "completion": 2})


@pytest.mark.parametrize(
    ("folder", "skipped"), [("with_notes", "requirements.txt"), ("sidecar", "manifest.json")]
)
def test_a_file_beside_the_data_is_skipped_with_a_note(folder, skipped):
    records, stats = read(CASES / folder)
    assert records == read(CASES / folder / "train.jsonl")[0]
    assert skipped in " ".join(stats.notes)


def test_a_kohya_project_has_class_images():
    spec = loraworks.Spec.parse({"base_model": "any", "dataset_path": CASES / "kohya_project"})
    data = prepare_images(spec, 32, 4, {})
    assert [image.name for image in data.train] == ["img/10_sks boat/a.png", "img/10_sks boat/b.png"]
    assert [image.name for image in data.class_images] == ["reg/1_boat/c.png", "reg/1_boat/d.png"]


def test_images_in_formats_that_are_not_read_are_named(command):
    done = command("data", CASES / "kohya_formats", "--json")
    report = json.loads(done.out)
    assert len(report["pictures"]) == 2
    assert all(name in " ".join(report["notes"]) for name in ("b.bmp", "d.avif"))
