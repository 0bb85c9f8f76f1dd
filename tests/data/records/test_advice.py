"""The settings that an error or a note suggests are taken from its text and applied, as `--set` would."""

import re

import pytest

from loraworks import DataError
from loraworks.data.records.checks import check_data
from loraworks.spec import DataSpec
from loraworks.spec.config_file import with_overrides
from tests.data.samples import read, turns

LONG = "The pool was built in the old mill, and its deep end is closed while the roof is mended."
PAIR, CHAT = {"prompt": "Q", "completion": "A"}, {"messages": turns("Q", "A")}
USER, ANSWER, WORSE = *turns("Q", "A"), turns("Q", "B")[1]
PREFERENCE = {"messages": [USER], "chosen": [ANSWER], "rejected": [WORSE]}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {}}}],
}
_SETTING = r'[\w.]+=(?:"[^"]*"|\[.*?\](?=[. ]|$)|\{.*\}|[\w.]*\w)'


def advised(message):
    """Return the first settings that a message suggests."""
    found = re.search(rf"[Ss]et ({_SETTING}(?: and {_SETTING})*)", message)
    return with_overrides({}, re.findall(_SETTING, found[1]))


def said(role, content="R"):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("given", "right"),
    [
        # Roles
        ([{"messages": [USER, said("agent", "A")]}], [CHAT]),
        ([{"messages": [USER, said("Support agent", "A")]}], [CHAT]),
        ([{"messages": [said("customer", "Q"), ANSWER]}], [CHAT]),
        *(
            (
                [{"messages": [USER, CALLING, said(role), ANSWER]}],
                [{"messages": [USER, CALLING, said("tool"), ANSWER]}],
            )
            for role in ("tool_output", "environment", "weather")
        ),
        ([{"messages": [USER, said("retrieval"), ANSWER]}], [{"messages": [USER, said("user"), ANSWER]}]),
        # Flags and masks
        ([PAIR | {"label": 1}, PAIR | {"completion": "B", "label": 0}], [CHAT]),
        ([PAIR | {"flagged": False}, PAIR | {"completion": "B", "flagged": True}], [CHAT]),
        ([CHAT | {"meta": {"passed": 1}}, {"messages": [USER, WORSE], "meta": {"passed": 0}}], [CHAT]),
        (
            [{"messages": [USER, WORSE | {"good": False}, USER, ANSWER | {"good": True}]}],
            [{"messages": [USER, WORSE | {"weight": 0}, USER, ANSWER]}],
        ),
        (
            [{"messages": [USER, WORSE, USER, ANSWER], "turn_mask": [0, 0, 0, 1]}],
            [{"messages": [USER, WORSE | {"weight": 0}, USER, ANSWER]}],
        ),
        (
            [{"prompt": [USER], "completion": [WORSE | {"good": False}]}],
            [{"messages": [USER, WORSE | {"weight": 0}]}],
        ),
        (
            [{"messages": [USER, WORSE | {"draft": True}, USER, ANSWER]}],
            [{"messages": [USER, WORSE | {"weight": 0}, USER, ANSWER]}],
        ),
        ([CHAT, {"messages": [USER, WORSE], "feedback": {"value": False}}], [CHAT]),
        ([{"input_ids": [4, 5], "keep_mask": [0, 1]}], [{"input_ids": [4, 5], "labels": [-100, 5]}]),
        # Text that is not used
        ([PAIR | {"document": LONG}], [{"messages": turns(f"{LONG}\n\nQ", "A")}]),
        ([PAIR | {"note": LONG * 3}], [{"messages": turns(f"{LONG * 3}\n\nQ", "A")}]),
        ([CHAT | {"meta": {"context": LONG * 3}}], [{"messages": turns(f"{LONG * 3}\n\nQ", "A")}]),
        ([CHAT | {"context": LONG}], [{"messages": turns(f"{LONG}\n\nQ", "A")}]),
        ([PAIR | {"passage": "P", "evidence": LONG}], [{"messages": turns(f"P\n\n{LONG}\n\nQ", "A")}]),
        ([PAIR | {"completion": "B", "corrected_answer": "A"}], [CHAT]),
        ([PAIR | {"rationale": LONG}], [{"messages": [USER, ANSWER | {"reasoning_content": LONG}]}]),
        ([PAIR | {"preamble": LONG}], [{"messages": turns("Q", "A", system=LONG)}]),
        ([PAIR | {"chat_history": [["H", "I"]]}], [{"messages": turns("H", "I", "Q", "A")}]),
        ([PAIR | {"rejected_answer": "B"}], [PREFERENCE]),
        ([PAIR | {"candidates": ["x", "y"]}], [{"messages": turns("Q\n\nA. x\nB. y", "A. x")}]),
        ([{"text": "Q", "summary": LONG}], [{"messages": turns("Q", LONG)}]),
        # Layouts
        ([{"question": "Q", "answer": "A", "response": "A"}], [CHAT]),
        (
            [{"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"}],
            [PREFERENCE],
        ),
        ([{"custom_id": "1", "body": CHAT | {"model": "m"}}], [CHAT]),
        (
            [
                {
                    "uuid": "1",
                    "chat_messages": [{"sender": "human", "text": "Q"}, {"sender": "assistant", "text": "A"}],
                }
            ],
            [CHAT],
        ),
        ([{"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "A"}}], [CHAT]),
        (
            [{"premise": "P", "hypothesis": "H", "label": "neutral"}],
            [{"text": "P", "text_pair": "H", "targets": {"label": "neutral"}}],
        ),
        (
            [{"tokens": ["Mira", "swims"], "ner_tags": ["B-PER", "O"]}],
            [{"text": "Mira swims", "targets": {"tags": ["B-PER", "O"]}}],
        ),
    ],
)
def test_following_an_errors_advice_gives_the_right_records(rows, given, right):
    with pytest.raises(DataError) as raised:
        rows(*given * 2)
    assert rows(*given * 2, **advised(raised.value.message)) == right * 2


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [4, 5], "prompt_mask": [1, 0]},
        {"messages": [USER, said("assistant", [{"type": "text", "text": "B", "train": False}])]},
        PAIR | {"answerA": "left", "answerB": "right"},
    ],
)
def test_no_setting_is_advised_that_would_misread_the_field(rows, row):
    with pytest.raises(DataError) as raised:
        rows(row)
    assert list(advised(raised.value.message)) == ["ignore_columns"]


@pytest.mark.parametrize(
    "text",
    ["<s>[INST] Q [/INST] A</s>", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"],
)
def test_following_the_note_on_templated_text_trains_only_the_answers(write, rows, text):
    (note,) = read(write({"text": text}))[1].notes
    assert rows({"text": text}, **advised(note)) == [CHAT]


@pytest.mark.parametrize(
    "pair", [{"prompt": "Q", "chosen": "A", "rejected": "B"}, CHAT | {"rejected_response": "B"}]
)
def test_following_the_advice_on_a_mix_trains_the_chosen_answers(write, rows, pair):
    head = {"name": "topic", "kind": "classification", "column": "topic"}
    with pytest.raises(DataError) as raised:
        check_data(DataSpec.parse({"dataset_path": write(pair | {"topic": "a"}), "heads": [head]}), {}, 60)
    assert rows(pair, **advised(raised.value.message)) == [CHAT]


def test_a_context_beside_messages_may_be_the_system_prompt(rows):
    with pytest.raises(DataError) as raised:
        rows(row := CHAT | {"context": LONG})
    settings = advised(raised.value.message.partition("if it is a system prompt")[2])
    assert rows(row, **settings) == [{"messages": turns("Q", "A", system=LONG)}]


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ({"role": "assistant", "said": "A"}, 'If "said" holds its content, rename that key to "content".'),
        ({"who": "assistant", "text": "A"}, 'If "who" holds its role, rename that key to "role".'),
    ],
)
def test_a_message_with_an_unknown_key_is_told_what_to_rename(rows, message, advice):
    with pytest.raises(DataError) as raised:
        rows({"messages": [USER, message]})
    assert advice in raised.value.message


def test_speakers_utterances_and_coheres_roles_need_no_advice(rows):
    messages = [{"speaker": "User", "utterance": "Q"}, {"speaker": "Chatbot", "utterance": "A"}]
    assert rows({"messages": messages}) == [CHAT]
