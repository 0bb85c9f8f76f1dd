"""Trying a grader for a request. A grading model of this service answers through the chat route."""

import asyncio
from collections.abc import Sequence
from functools import partial

import httpx
from fastapi import Request
from starlette.types import Receive, Scope, Send

from app.admission import CallerLeft, run_charged
from app.context import Context
from loraworks.errors import NotFoundError, error_from_code
from loraworks.grading.isolation import results_within
from loraworks.grading.judges import Question, Reply
from loraworks.grading.one_answer import grade_one
from loraworks.grading.parts import GraderContext
from loraworks.grading.samples import Grade, Poll
from loraworks.spec.grader_runs import GraderResult, GraderRun
from loraworks.spec.graders import ScoreModelGrader


async def run_grader(context: Context, request: Request, run: GraderRun) -> GraderResult:
    def poll() -> None:
        if context.admission.caller_left.is_set():
            raise CallerLeft

    judge = partial(_ask_chat, request, asyncio.get_running_loop())
    return await run_charged(
        grade_one, run, GraderContext(home=context.settings.home, judge=judge, poll=poll)
    )


def _ask_chat(
    request: Request,
    loop: asyncio.AbstractEventLoop,
    grader: ScoreModelGrader,
    questions: Sequence[Question],
    poll: Poll,
) -> list[Reply | Grade]:
    replies = [asyncio.run_coroutine_threadsafe(_chat(request, grader.model, q), loop) for q in questions]
    return results_within(replies, grader.timeout_seconds, poll)


async def _chat(request: Request, model: str, question: Question) -> Reply:
    """Call the chat route in this process with the caller's key, so that its rights and its limits apply."""

    async def service(scope: Scope, receive: Receive, send: Send) -> None:
        await request.app({**scope, "server": request.scope.get("server")}, receive, send)

    headers = [(name, value) for name, value in request.headers.raw if name in (b"host", b"authorization")]
    async with httpx.AsyncClient(transport=httpx.ASGITransport(service), trust_env=False) as client:
        body = question.as_chat_request(model)
        response = await client.post("http://localhost/v1/chat/completions", json=body, headers=headers)
    if response.is_success:
        return Reply.of_completion(response.json())
    error = response.json()["error"]
    if error["code"] == NotFoundError.code:
        error["message"] += " Only a job, or `loraworks grade` on your machine, loads any other model."
    raise error_from_code(error["code"], f"The grader's model cannot answer. {error['message']}", "grader")
