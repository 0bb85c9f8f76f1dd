"""What a run was made from: the exact base model, the data and the libraries."""

from loraworks.formats.stored import Document


class BaseModelVersion(Document):
    """The exact weights that a base model's name stood for."""

    name: str
    revision: str | None  # the commit, for a model on the hub
    weights: dict[str, str]  # each weight file's SHA-256, for a local folder or file


class DatasetVersion(Document):
    """The commit that a hub dataset was read at."""

    name: str
    revision: str | None  # None if it came from the cache while the hub could not be reached


class Origin(Document):
    """The versions of the inputs that a run keeps to. Each checkpoint stores them."""

    base_model: BaseModelVersion | None  # None for a caller's own module
    hub_datasets: list[DatasetVersion]
    teacher_model: BaseModelVersion | None = None


class Provenance(Origin):
    """The `provenance` of a report."""

    data_fingerprint: str
    versions: dict[str, str]  # of loraworks, Python and the libraries that affect the result
