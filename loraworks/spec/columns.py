"""The `columns` setting, which says where in a row each part of an example is."""

from typing import Annotated

from pydantic import Field

from loraworks.spec.fields import Column, SettingsGroup, expect

_Template = Annotated[str, Field(max_length=20_000, pattern=r"^[^\x00]*\{[^\x00]+\}[^\x00]*$")]
_Source = Annotated[
    Column | _Template,
    expect("a column's name, its position from 1, a path such as a.b, or a template such as {a} {b}"),
]


class Columns(SettingsGroup):
    """The column that holds each part of an example. Each is a column's name, a position from 1 in a table
    with no header, a path into a nested field such as `answers.0.text`, or a template over several columns
    such as `"{title}: {question}"`."""

    prompt: _Source | None = None
    """The user's turn, or the list of messages before the answer."""
    completion: _Source | None = None
    """The answer to learn."""
    input: _Source | None = None
    """Context that is added after the prompt, following a blank line."""
    passage: _Source | None = None
    """Context that is added before the prompt, followed by a blank line."""
    choices: _Source | None = None
    """The choices of a multiple-choice question. They are listed after the prompt."""
    system: _Source | None = None
    """The system prompt."""
    history: _Source | None = None
    """The earlier turns, as messages or as `[user, assistant]` pairs."""
    reasoning: _Source | None = None
    """The reasoning that leads to the answer."""
    messages: _Source | None = None
    """A whole conversation, as a list of messages."""
    images: Column | None = None
    """A row's picture or list of pictures, for a [model that sees](vision.md). In another part's template,
    this column stands for its pictures."""
    tools: _Source | None = None
    """The definitions of the tools that a conversation may call."""
    text: _Source | None = None
    """Plain text, a transcript, or the text that a head reads."""
    text_pair: _Source | None = None
    """The second text of a sentence pair, for a head."""
    chosen: _Source | None = None
    """The better answer of a preference pair."""
    rejected: _Source | None = None
    """The worse answer of a preference pair."""
    label: Column | None = None
    """A true-or-false column that says whether the answer is good, for KTO."""
    input_ids: _Source | None = None
    """The token ids of a row that is tokenised already."""
    labels: _Source | None = None
    """The same token ids, with -100 for each token that is not trained."""
    attention_mask: _Source | None = None
    """A list with 1 for each real token and 0 for padding."""
    loss_mask: _Source | None = None
    """A list with 1 for each token that is trained and 0 for the others."""
    train_if: Column | None = None
    """A true-or-false column. Rows where it is false are dropped. If it is a key of the messages, such as
    `messages.keep`, answers where it is false are only context."""
    skip_if: Column | None = None
    """The opposite of `train_if`: what it marks as true is not trained."""
