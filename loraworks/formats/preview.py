"""The start of a data file, as `GET /datasets/{id}/preview` returns it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue

Content = Literal["text", "labels", "flags", "numbers", "lists", "pictures"]


class PreviewColumn(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    name: str | int
    """How a setting names it. It is a position from 1 if the table was read without a header."""
    content: Content
    """What its first cells hold. `labels` are short values that repeat, and `flags` say true or false.
    `pictures` are in the cells, or are files of the same zip that the cells name."""


class Preview(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    columns: list[PreviewColumn]
    rows: list[list[str]]
    """A cell for each column, as text. A long one is cut, and ends with an ellipsis. A picture's bytes or
    base64 are replaced with `<picture>`, here and in `items`."""
    items: list[dict[str, JsonValue] | None] = []
    """The same rows whole, as a grader reads them. One that is too large or too deeply nested is null."""
    has_more: bool
    problem: str | None = None
    """Why the first invalid row, which `rows` leaves out, cannot be read."""
    images: int | None = None
    """The number of images, if the file is a zip of them with at most a caption for each. Each row is then an
    image's name and caption, or a row of the table of captions."""
    has_images: bool = False
    """Whether the file is a zip with images. If `images` is null, the rows are from a table beside them."""
    picture_column: str | int | None = None
    """The column with the rows' pictures, if they have any. If its `content` is `lists`, they are inside its
    conversations."""
    shape: str | None = None
    """The shape that a job with no `columns` or `heads` would read the rows as, if that is clear."""
    parts: dict[str, str | int] = {}
    """The column that holds each part of that shape, such as `prompt`."""
    label_column: str | int | None = None
    """The column that an encoder with no `heads` would learn, if exactly one looks like labels."""
    feedback_column: str | None = None
    """The column of flags whose name suggests that it says whether each row's answer is good."""
