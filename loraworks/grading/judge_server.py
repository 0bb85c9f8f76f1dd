"""Grading models on the operator's server, which has OpenAI's chat API. No request can name a server."""

import os
import ssl
import time
from collections.abc import Sequence
from functools import cache

from loraworks.grading.isolation import on_thread, results_within
from loraworks.grading.judges import Question, Reply
from loraworks.grading.samples import Grade, Poll
from loraworks.spec.graders import ScoreModelGrader

_RETRY_SECONDS = (0.5, 2, 8)


def ask_server(grader: ScoreModelGrader, questions: Sequence[Question], poll: Poll) -> list[Reply | Grade]:
    _tls_context()  # before the threads, each of which would make one
    replies = [on_thread(_ask, grader, question) for question in questions]
    return results_within(replies, grader.timeout_seconds, poll)


@cache
def _tls_context() -> ssl.SSLContext:
    """httpx would otherwise read every trusted certificate again for each request."""
    import httpx

    return httpx.create_ssl_context()


def _ask(grader: ScoreModelGrader, question: Question) -> Reply | Grade:
    """Try again while the server is busy or away. No error quotes the server, which may repeat the key."""
    import httpx  # a bare GPU image may have none

    url = f"{os.environ['LORAWORKS_JUDGE_URL'].rstrip('/')}/chat/completions"
    key, body = os.environ.get("LORAWORKS_JUDGE_API_KEY"), question.as_chat_request(grader.model)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    deadline = time.monotonic() + grader.timeout_seconds
    for pause in (*_RETRY_SECONDS, None):
        try:
            response = httpx.post(
                url, json=body, headers=headers, timeout=grader.timeout_seconds, verify=_tls_context()
            )
        except httpx.TimeoutException:
            return Grade.late(grader.timeout_seconds)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = f"could not reach the server in LORAWORKS_JUDGE_URL ({type(error).__name__})"
        else:
            problem = f"got the HTTP status {response.status_code} from the server in LORAWORKS_JUDGE_URL"
            if response.is_success:
                try:
                    return Reply.of_completion(response.json())
                except (ValueError, LookupError, TypeError, AttributeError):
                    return Grade.failed("got no chat completion from the server in LORAWORKS_JUDGE_URL")
            if not (response.is_server_error or response.status_code == 429):
                break
        if pause is None or time.monotonic() + pause > deadline:
            break
        time.sleep(pause)
    return Grade.failed(problem)
