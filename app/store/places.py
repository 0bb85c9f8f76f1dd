"""Where things are in storage.

datasets/<sha256>                 an upload, stored once however often it is sent
projects/<id>/<job>-<attempt>/    one attempt's output, as `loraworks train` writes it
projects/<id>/data/               copies of the datasets that a project names by their path
"""

from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.store.storage import Storage
from app.store.tables import Dataset
from loraworks.errors import SpecError, StorageError
from loraworks.spec import Spec

COPIES = "data"


def of_dataset(sha256: str) -> str:
    return f"datasets/{sha256}"


def of_project(project_id: str, *inner: str) -> str:
    return "/".join(("projects", project_id, *inner))


def attempt_folder(job_id: int, attempt: int) -> str:
    return f"{job_id}-{attempt}"


def uploads_of(session: Session, spec: Spec, owner: str | None = None) -> list[Dataset]:
    """The uploads that a spec uses. They cannot be deleted until the transaction ends."""
    wanted = [dataset.id for dataset in spec.all_datasets() if dataset.id]
    query = select(Dataset).where(Dataset.id.in_(wanted)).with_for_update(read=True, key_share=True)
    rows = session.scalars(query if owner is None else query.where(Dataset.owner == owner)) if wanted else ()
    found = {row.id: row for row in rows}
    for missing in (name for name in wanted if name not in found):
        param = "eval_dataset_id" if missing == spec.eval_dataset_id else "dataset_id"
        raise SpecError(
            f'{param} "{missing}" is not an upload. Send the file to POST /api/v1/datasets, '
            "and use the id in the answer.",
            param,
        )
    return list(found.values())


def fetch_uploads(storage: Storage, uploads: list[Dataset], scratch: Path) -> dict[str, tuple[str, str]]:
    """Each upload's id, to a file on this machine and the name that it was sent under."""
    found = {}
    for upload in uploads:
        place = of_dataset(upload.sha256)
        if storage.size(place) is None:
            raise StorageError(
                f"The upload {upload.id} is not in {storage.shown('datasets')}. The API and every worker "
                "need the same LORAWORKS_STORAGE_URL."
            )
        file = (storage.folder or scratch) / place
        if not storage.folder:
            storage.get(place, file)
        found[upload.id] = str(file), upload.filename
    return found
