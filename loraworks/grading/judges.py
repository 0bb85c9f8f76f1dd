"""The `score_model` grader: the question that a grading model (a judge) is asked, and reading its reply."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from loraworks.errors import encodable
from loraworks.grading.checks import quoted
from loraworks.grading.samples import Grade, Poll
from loraworks.spec.graders import JudgeSampling, ScoreModelGrader

QUESTIONS_AT_ONCE = 16

_DEFAULT_MAX_TOKENS = 1024
_REASONING_CHARS = {"minimal": 200, "low": 400, "medium": 1000, "high": 2000, "xhigh": 4000, "max": 8000}
_NUMBER = r"-?\d++(?:\.\d++)?(?:[eE][-+]?\d++)?"
_SCORE = re.compile(rf'(?<!\\)"result"\s*+:\s*+({_NUMBER})|\A\s*+({_NUMBER})\s*+\Z')


@dataclass(frozen=True)
class Question:
    """A chat request whose answer must follow a JSON schema."""

    messages: list[dict[str, str]]
    schema: dict[str, Any]
    max_tokens: int
    temperature: float
    top_p: float
    seed: int

    def as_chat_request(self, model: str) -> dict[str, Any]:
        """Return the body of a request to OpenAI's chat API."""
        schema = {"name": "score", "schema": self.schema, "strict": True}
        return {
            "model": model,
            "messages": self.messages,
            "response_format": {"type": "json_schema", "json_schema": schema},
            "max_completion_tokens": self.max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "seed": self.seed,
        }


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int  # of the question and the reply together

    @classmethod
    def of_completion(cls, completion: Any) -> "Reply":
        """Read the body of a response of OpenAI's chat API."""
        tokens = (completion.get("usage") or {}).get("total_tokens") or 0
        return cls(str(completion["choices"][0]["message"].get("content") or ""), int(tokens))


# It answers up to `QUESTIONS_AT_ONCE` questions. Where it could not, it gives a failed grade.
Judge = Callable[[ScoreModelGrader, Sequence[Question], Poll], Sequence[Reply | Grade]]


def question_for(grader: ScoreModelGrader, contents: Sequence[str]) -> Question:
    """`contents` are the grader's messages, with their templates filled in."""
    sampling, (low, high) = grader.sampling_params or JudgeSampling(), grader.range
    properties: dict[str, Any] = {"result": {"type": "number", "minimum": low, "maximum": high}}
    keys = f'"result" is the score, a number from {low:g} to {high:g}'
    if chars := _REASONING_CHARS.get(sampling.reasoning_effort or "", 0):
        properties = {"reasoning": {"type": "string", "maxLength": chars}} | properties
        keys = f'"reasoning" explains the score, and {keys}'
    messages = [
        {"role": "system" if message.role == "developer" else message.role, "content": content}
        for message, content in zip(grader.input, contents, strict=True)
    ]
    messages[-1]["content"] += f"\n\nReply with a JSON object in which {keys}."
    schema: dict[str, Any] = {"type": "object", "properties": properties, "required": [*properties]}
    return Question(
        messages,
        schema | {"additionalProperties": False},
        sampling.max_completions_tokens or _DEFAULT_MAX_TOKENS + chars,
        sampling.temperature or 0,
        1 if sampling.top_p is None else sampling.top_p,
        sampling.seed or 0,
    )


def grade_of(grader: ScoreModelGrader, reply: Reply) -> Grade:
    """Read the score. A server that does not enforce the schema may put text around it, or give only it."""
    text, (low, high) = encodable(reply.text), grader.range
    if not (scores := _SCORE.findall(text)):
        failed = Grade.failed(f"found no score in its model's reply, {quoted(text)}")
        return replace(failed, judge_tokens=reply.tokens)
    score = min(high, max(low, float("".join(scores[-1]))))
    return Grade(float(score), reason=f"The model replied: {text[:10_000]}", judge_tokens=reply.tokens)
