"""What each kind of grader gives an answer."""

import datetime
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

from loraworks import SpecError
from loraworks.data.readers.json_files import parse_json
from loraworks.data.records.calls import ToolCall
from loraworks.grading import checks
from loraworks.grading.samples import Sample
from loraworks.grading.scorers import arguments_for, scorer_for
from loraworks.grading.templates import render
from loraworks.spec.graders import Grader

parsed = TypeAdapter(Grader).validate_python


def reward(settings, answer, reference=None):
    grader = parsed(settings | ({} if reference is None else {"reference": "{{item.answer}}"}))
    sample = answer if isinstance(answer, Sample) else Sample(answer)
    return scorer_for(grader)(*arguments_for(grader, {"answer": reference}, sample)).reward


def test_templates_read_nested_values_as_the_file_wrote_them():
    item = parse_json('{"price": 1.50, "Final answer": "é", "a": {"b": [7, {"c": true}]}, "cell": "[1, 2]"}')
    item |= {"day": datetime.date(2024, 5, 6), "trap": "{{item.price}}"}
    sample = Sample(' {"k": [null]}\n', (ToolCall("f", {"city": "Oslo"}),), "so")
    for template, text in {
        "{{item.price}} {{ item.Final answer }} {{item.day}}": "1.50 é 2024-05-06",
        "{{item.a.b[0]}} {{item.a.b[-1].c}} {{item.a}} {{item.cell[1]}}": '7 true {"b": [7, {"c": true}]} 2',
        '{"x": {"y": {{item.a.b[0]}}}} \\boxed{{1}}': '{"x": {"y": 7}} \\boxed{{1}}',
        "{{item.trap}} {{sample.output_reasoning}}": "{{item.price}} so",
        "{{sample.output_text}}|{{sample.output_json.k}}": '{"k": [null]}|[null]',
        "{{sample.output_tools[0].function.arguments}}": '{"city": "Oslo"}',
        "{{sample.choices[0].message.tool_calls[0].function.name}}": "f",
    }.items():
        assert render(template, item, sample) == text


@pytest.mark.parametrize(
    ("operation", "rewards"),
    [("eq", [1, 0, 0, 0]), ("ne", [0, 1, 1, 1]), ("like", [1, 1, 0, 0]), ("ilike", [1, 1, 1, 0])],
)
def test_string_checks(operation, rewards):
    answers = [" Straße\n", "the Straße", "STRASSE", "Stra"]
    assert [reward({"type": "string_check", "operation": operation}, a, "Straße") for a in answers] == rewards


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("3 + 4 = 7.", "7", "4"),
        ("It costs $1,234.50", "1234.5", "234.5"),
        ("1,2,3", 3, 123),
        ("so -5", "So it is #### -5", "5"),
        ("a loss of -$5", -5, 5),
        ("pages 10-3", 3, -3),
        ("\u22120.5", "-.5", ".5"),
        ("3/4", 0.75, 4),
        ("\\boxed{\\frac{1}{2}}", "1/2", 2),
        ("2e-3", 0.002, -3),
        ("12345678901234567891", "12345678901234567891", "12345678901234567890"),
        ("1/0", 0, 1),
    ],
)
def test_the_last_number_is_compared(answer, right, wrong):
    assert [reward({"type": "number"}, answer, each) for each in (right, wrong)] == [1, 0]


def test_only_the_end_of_a_huge_text_is_searched_for_its_last_number(monkeypatch):
    """A regular expression holds the GIL, so searching all of it would stall the API's other requests."""
    searched, pattern = [], checks._NUMBER
    watched = SimpleNamespace(finditer=lambda text: (searched.append(len(text)), pattern.finditer(text))[1])
    monkeypatch.setattr(checks, "_NUMBER", watched)
    assert reward({"type": "number"}, "1 " * 200_000 + r"-\frac{3}{4}" + " so" * 200_000, -0.75) == 1
    assert reward({"type": "number"}, "1" + "0" * 400_000 + "7", 7) == 0
    assert max(searched) <= 20_000


def test_a_number_may_be_within_either_tolerance():
    grader = {"type": "number", "tolerance": 0.1, "relative_tolerance": 0.01}
    pairs = [("1.1", 1), ("1.11", 1), ("1010", 1000), ("1011", 1000), ("none", 0)]
    assert [reward(grader, *pair) for pair in pairs] == [1, 0, 1, 0, 0]


def test_a_pattern_matches_or_extracts():
    grader = {"type": "pattern", "pattern": "<a>(.*?)</a>"}
    assert [reward(grader, answer) for answer in ("x <a></a>", "<a>")] == [1, 0]
    assert [reward(grader, "<a>1</a> <a> 2 </a>", reference) for reference in (2, 1)] == [1, 0]


def test_a_schema_passes_only_json_that_follows_it():
    schema = {"properties": {"n": {"$ref": "#/$defs/n"}}, "required": ["n"], "$defs": {"n": {"minimum": 1}}}
    answers = ['{"n": 1}', '{"n": 0}', "{}", '{"n": NaN}', '{"n": 1} and more', "[" * 5000]
    assert [reward({"type": "json_schema", "schema": schema}, a) for a in answers] == [1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "text"}, r"invalid at \$.type"),
        ({"items": {"$ref": "#/$defs/gone"}}, "not inside it"),
        ({"name": "answer", "schema": {"type": "object"}}, "wrapped"),
    ],
)
def test_a_schema_that_cannot_work_is_refused(schema, words):
    with pytest.raises(SpecError, match=words):
        reward({"type": "json_schema", "schema": schema}, "1")


def test_a_schema_fetches_nothing(tmp_path):
    (file := tmp_path / "other.json").write_text("{}")  # jsonschema's default would read it
    with pytest.raises(SpecError, match="Nothing is fetched"):
        reward({"type": "json_schema", "schema": {"$ref": file.as_uri()}}, "1")


@pytest.mark.parametrize(
    "reference",
    [
        [{"name": "g"}, {"name": "f", "arguments": {"n": 1.0}}],
        '[{"type": "function", "function": {"name": "f", "arguments": "{\\"n\\": 1}"}}, {"name": "g"}]',
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"n": 1}}, {"name": "g"}]},
    ],
)
def test_tool_calls_are_compared_in_any_order(reference):
    right, other, g = ToolCall("f", {"n": 1}), ToolCall("f", {"n": 2}), ToolCall("g", {})
    answers = [Sample("", calls) for calls in [(right, g), (other, g), (right,), ()]]
    assert [reward({"type": "tool_call"}, answer, reference) for answer in answers] == [1, 0, 0, 0]
    assert [reward({"type": "tool_call", "compare": "names"}, a, reference) for a in answers] == [1, 1, 0, 0]
    assert [reward({"type": "tool_call"}, answer, []) for answer in answers] == [0, 0, 0, 1]


def similarity(metric, answer, reference):
    return reward({"type": "text_similarity", "evaluation_metric": metric}, answer, reference)


def test_similarity_reads_any_script():
    assert similarity("fuzzy_match", "abcd", "abxy") == 0.5
    assert similarity("rouge_1", "Паром уходит!", "паром пришёл") == 0.5
    assert similarity("rouge_l", "渡船九点", "渡船十時") == 0.5
    assert similarity("rouge_2", "...", "a b") == 0


@pytest.mark.slow
def test_similarity_agrees_with_the_metrics_reference_implementations():
    from rouge_score.rouge_scorer import RougeScorer
    from sacrebleu import sentence_bleu

    reference = "the ferry leaves the north pier at nine and the dog rides free"
    for answer in (reference, "the ferry leaves the north pier at ten with a dog", "nine ferry", "the dog"):
        for n in ("1", "2", "3", "4", "5", "L"):
            theirs = RougeScorer([f"rouge{n}"]).score(reference, answer)[f"rouge{n}"].fmeasure
            assert similarity(f"rouge_{n.lower()}", answer, reference) == pytest.approx(theirs)
        theirs = sentence_bleu(answer, [reference]).score / 100
        assert similarity("bleu", answer, reference) == pytest.approx(theirs)
    assert similarity("gleu", "a b c", "a b d") == 0.5  # 3 of 6 n-grams
    assert similarity("meteor", "ferries leave", "ferry leaves") == 1 - 0.5 * (1 / 2) ** 3  # by their stems
