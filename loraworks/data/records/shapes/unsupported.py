"""Layouts that are recognised but not read. Each is refused by its name, with what to do instead."""

from collections.abc import Callable
from typing import NoReturn

from loraworks.data.records.shapes.shape import RowParts, Shape, Values, names
from loraworks.errors import DataError

_AS_CONVERSATIONS = 'Write each conversation as one row, with its turns in a "messages" list.'
_AS_PAIRS = 'Write each comparison as one row, with "prompt", "chosen" and "rejected".'


def _refused(
    layout: str, columns: list[str], advice: str, matches: Callable[[Values], bool] | None = None
) -> Shape:
    """`columns` has, for each column of the layout, its possible names."""

    def refuse(row: RowParts) -> NoReturn:
        raise DataError(f"this is {layout}, which loraworks does not read. {advice}", "columns")

    required = {f"column {number}": names(known) for number, known in enumerate(columns, 1)}
    return Shape("unsupported", refuse, required, matches=matches, with_heads=False)


def _has_speaker(values: Values) -> bool:
    return str(values["column 1"]).lower() in (
        "system",
        "user",
        "human",
        "prompter",
        "assistant",
        "gpt",
        "bot",
    )


# These would otherwise be mistaken for a shape that is read, so they come first in the table.
LOOKALIKES = (
    _refused(
        "CoQA's format, with several questions about one story",
        ["story", "questions", "answers"],
        _AS_CONVERSATIONS,
        lambda values: isinstance(values["column 2"], list),
    ),
    _refused("Gemini's preference format", ["contents", "completions"], _AS_PAIRS),
)
SHAPES = (
    _refused(
        "OpenAssistant's (OASST) flat format, with one message in each row",
        ["message_id", "parent_id", "text", "role"],
        f"Follow parent_id from each final answer back to its first prompt. {_AS_CONVERSATIONS}",
    ),
    _refused(
        "OpenAssistant's (OASST) format of message trees",
        ["message_tree_id", "prompt"],
        f"Choose one path through each tree's replies. {_AS_CONVERSATIONS}",
    ),
    _refused(
        "a chat log with one message in each row",
        ["role from speaker sender author", "text content message value"],
        _AS_CONVERSATIONS,
        _has_speaker,
    ),
    _refused(
        "a Claude export", ["uuid", "chat_messages"], "To read its turns, set columns.messages=chat_messages."
    ),
    _refused(
        "a request file of OpenAI's Batch API",
        ["custom_id", "body"],
        "If its conversations end with their answers, set columns.messages=body.messages.",
    ),
    _refused(
        "the Chatbot Arena format", ["conversation_a response_a", "conversation_b response_b"], _AS_PAIRS
    ),
    _refused("Stanford Human Preferences (SHP)", ["human_ref_a", "human_ref_b"], _AS_PAIRS),
    _refused(
        "stepwise supervision for a process reward model",
        ["prompt", "completions", "labels"],
        "Keep the rows whose steps are all right, and join the steps into one answer.",
    ),
    _refused(
        "a prompt with several rated answers, as in UltraFeedback",
        ["instruction prompt question", "completions responses"],
        _AS_PAIRS,
    ),
    _refused(
        "triplets for an embedding model",
        ["anchor query", "positive pos", "negative neg"],
        "Write each pair of texts as one row with a label, and train a head on it.",
    ),
    _refused(
        "prompts for reinforcement learning, in verl's format",
        ["prompt", "reward_model"],
        "To learn from rewards, set a grader that reads {{item.reward_model.ground_truth}}. To train on the "
        "expected answers, set columns.completion=reward_model.ground_truth.",
    ),
)
