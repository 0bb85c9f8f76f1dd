"""The grader's settings: OpenAI's shapes are taken as they are, and a mistake is refused by its place."""

import math

import pytest
from openai.types import graders as openai_graders

from loraworks import Spec, SpecError
from loraworks.spec.formula import parse_formula
from loraworks.spec.graders import GRADER_CLASSES

REQUIRED = {"base_model": "a/b", "dataset_path": "data.jsonl"}
TEXTS = {"name": "n", "input": "{{ sample.output_text }}", "reference": "{{item.answer}}"}
EQUAL = {"type": "string_check", "operation": "eq", **TEXTS}
JUDGE = {"type": "score_model", "name": "j", "model": "a/judge", "input": [{"role": "user", "content": "x"}]}


def parsed(grader):
    return Spec.parse(REQUIRED | {"grader": grader}).grader


def multi(formula="a", **graders):
    return {"type": "multi", "graders": graders or {"a": EQUAL}, "calculate_output": formula}


def test_every_field_of_openais_graders_is_accepted_and_survives_storing():
    content = [{"type": "input_text", "text": "Score"}, "{{sample.output_text}}"]
    sampling = {"seed": 1, "top_p": 0.9, "temperature": 1, "max_completions_tokens": 9}
    judge = JUDGE | {
        "input": [{"type": "message", "role": "developer", "content": content}],
        "range": [1, 5],
        "sampling_params": sampling | {"reasoning_effort": "low"},
    }
    theirs = [
        openai_graders.StringCheckGrader.model_validate(EQUAL),
        openai_graders.TextSimilarityGrader(type="text_similarity", evaluation_metric="bleu", **TEXTS),
        openai_graders.ScoreModelGrader.model_validate(judge),
        openai_graders.ScoreModelGrader.model_validate(JUDGE),  # which is dumped with nulls
        openai_graders.MultiGrader(type="multi", name="m", graders=EQUAL, calculate_output="2 * n"),
    ]
    schema = {"type": "json_schema", "schema": {"const": None}}
    for given in [*(grader.model_dump() for grader in theirs), schema]:
        spec = Spec.parse(REQUIRED | {"grader": given})
        assert spec.grader.type == given["type"]
        assert Spec.parse(spec.to_stored()).grader == spec.grader
    assert parsed(judge).input[0].content == "Score\n{{sample.output_text}}"
    assert spec.to_stored()["grader"]["schema"] == {"const": None}


@pytest.mark.parametrize(
    ("grader", "param", "words"),
    [
        ("exact", "grader", "mapping of settings with a type"),
        (len, "grader", "argument `grader` of loraworks.train"),
        ({"type": "string_chek"}, "grader.type", 'Did you mean "string_check"'),
        ({"type": "number"}, "grader.reference", "is required"),
        (EQUAL | {"operator": "eq"}, "grader.operator", 'Did you mean "operation"'),
        (EQUAL | {"reference": "{{answer}}"}, "grader.reference", "{{item.NAME}}"),
        (EQUAL | {"reference": "{item.answer}"}, "grader.reference", "{{item.NAME}}"),
        (EQUAL | {"reference": "item.answer"}, "grader.reference", "{{item.NAME}}"),
        (EQUAL | {"input": "sample.output_text"}, "grader.input", "{{item.NAME}}"),
        (EQUAL | {"reference": "{{row.answer}}"}, "grader.reference", "{{item.NAME}}"),
        (EQUAL | {"input": "{{sample.text}}"}, "grader.input", "output_text"),
        ({"type": "pattern", "pattern": "("}, "grader.pattern", "regular expression"),
        ({"type": "json_schema", "schema": {"const": math.nan}}, "grader.schema", "finite numbers"),
        ({"type": "text_similarity", "evaluation_metric": "cosine"}, "grader.evaluation_metric", "embedding"),
        ({"type": "python", "source": "def grade(): ..."}, "grader.source", "no request may carry code"),
        ({"type": "python", "name": "../other"}, "grader.name", "letters, digits"),
        (multi(a={"type": "python", "name": "a", "source": ""}), "grader.graders.a.source", "carry code"),
        (multi(a=multi()), "grader.graders.a.type", "cannot hold another"),
        (multi("a + b"), "grader.calculate_output", '"b", which is not one of the keys'),
        (JUDGE | {"model": "http://127.0.0.1/v1"}, "grader.model", "not a URL"),
        (JUDGE | {"range": [1, 0]}, "grader.range", "lower and then a higher"),
        (
            JUDGE | {"input": [{"content": {"type": "input_image", "image_url": "x"}}]},
            "grader.input.0.content",
            "no images",
        ),
    ],
)
def test_a_mistake_is_refused_with_its_place(grader, param, words):
    with pytest.raises(SpecError) as refused:
        parsed(grader)
    assert (refused.value.param, words in refused.value.message) == (param, True), refused.value.message


@pytest.mark.parametrize(
    ("formula", "value"),
    [
        ("(a + class) / 2", 2.5),
        ("2 * a ^ 2 - -1e-1", 8.1),
        ("max(a, class, 1) * min(a, .5)\n + abs(-1)", 2.5),
        ("floor(2.5) + ceil(2.5) + sqrt(a * 8) + log(exp(class))", 12),
    ],
)
def test_a_formula_has_the_usual_arithmetic(formula, value):
    assert parse_formula(formula, ["a", "class"])({"a": 2.0, "class": 3.0}) == pytest.approx(value)


@pytest.mark.parametrize(
    "formula",
    ["a.real", "print(a)", "[a][0]", "a if a else 1", "'a'", "a +", "abs(a, a)", "1j", "-" * 1500 + "a"],
    ids=lambda formula: formula[:12],
)
def test_a_formula_is_only_arithmetic(formula):
    with pytest.raises(SpecError, match=r"grader\.calculate_output should be"):
        parsed(multi(formula))


def test_the_schema_describes_each_grader_for_a_form():
    schema = Spec.model_json_schema()
    choices = schema["properties"]["grader"]["anyOf"][0]["discriminator"]["mapping"]
    assert len(choices) == len(GRADER_CLASSES)
    for reference in choices.values():
        described = schema["$defs"][reference.rpartition("/")[2]]
        assert described["description"] and "Grader" not in described["title"]
        assert all(field["description"] for field in described["properties"].values())
