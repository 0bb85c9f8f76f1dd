import pytest

from loraworks.data.records.calls import ToolCall, same_calls, same_names


@pytest.mark.parametrize(
    ("given", "expected", "same"),
    [
        ([{"a": 1, "b": [{"c": None}]}], [{"b": [{"c": None}], "a": 1.0}], True),
        ([{"a": 1}, {"a": 2}], [{"a": 2}, {"a": 1}], True),
        ([{"a": 1}], [{"a": True}], False),
        ([{"a": 1}], [{"a": "1"}], False),
        ([{"a": [1, 2]}], [{"a": [2, 1]}], False),
        ([{"a": 1, "b": 2}], [{"a": 1}], False),
    ],
)
def test_arguments_are_compared_as_json_values(given, expected, same):
    calls = [[ToolCall("f", arguments) for arguments in side] for side in (given, expected)]
    assert (same_calls(*calls), same_names(*calls)) == (same, True)


def test_another_function_or_a_repeated_call_is_wrong():
    one = [ToolCall("f", {})]
    for other in ([ToolCall("g", {})], one * 2, []):
        assert (same_calls(one, other), same_names(one, other)) == (False, False)
