"""`loraworks grade`, with no service."""

import json

import pytest

CONFIG = """
base_model: a/b
grader:
  type: multi
  graders:
    right: {type: number, reference: "{{item.answer}}"}
    polite: {type: string_check, operation: ilike, reference: please}
  calculate_output: right + polite / 2
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "job.yaml").write_text(CONFIG)
    return tmp_path / "job.yaml"


def test_it_prints_the_reward_and_its_parts_and_says_why(command, config):
    done = command("grade", config, "It is 41. Please.", "--item", '{"answer": 42}')
    assert (done.status, done.out) == (0, "reward: 0.5\n  right: 0\n  polite: 1\n")
    assert 'right: The last number is "41", and the reference is "42".' in done.err
    changed = ["--set", "grader.graders.right.reference={{item.n}}", "--item", '{"n": 41}', "--json"]
    assert json.loads(command("grade", config, "41", *changed).out)["reward"] == 1


def test_an_answer_may_start_with_a_minus_sign(command, config):
    assert "right: 1" in command("grade", config, "-5", "--item", '{"answer": -5}').out
    assert command("grade", config, "5", "--item", '{"answer": 5}', "--jsn").status == 2


@pytest.mark.parametrize(
    ("text", "item", "words"),
    [
        (CONFIG, "{}", 'no column "answer"'),
        (CONFIG, "[1]", "item should be"),
        (CONFIG, "answer", "Write it as JSON"),
        (CONFIG.replace('"', ""), "{}", "Put quotes around a template"),
        ("type: number", "{}", "has no grader"),
    ],
    ids=range(5),
)
def test_bad_input_exits_with_2(command, config, text, item, words):
    config.write_text(text)
    done = command("grade", config, "41", "--item", item)
    assert (done.status, done.out) == (2, "") and words in done.err
