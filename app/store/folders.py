"""Where the service keeps files, under its home.

datasets/<sha256>                 an upload, stored once however often it is sent
projects/<id>/<job>-<attempt>/    one attempt's output, as `loraworks train` writes it
"""

from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.store.tables import Dataset
from loraworks.errors import SpecError
from loraworks.spec import Spec


def dataset_file(home: Path, sha256: str) -> Path:
    return home / "datasets" / sha256


def project_folder(home: Path, project_id: str) -> Path:
    return home / "projects" / project_id


def uploads_of(session: Session, home: Path, spec: Spec) -> dict[str, tuple[str, str]]:
    """The stored file and the name of each upload that the spec uses."""
    wanted = [dataset.id for dataset in spec.all_datasets() if dataset.id]
    rows = session.scalars(select(Dataset).where(Dataset.id.in_(wanted)))
    found = {row.id: (str(dataset_file(home, row.sha256)), row.filename) for row in rows}
    for missing in (name for name in wanted if name not in found):
        param = "eval_dataset_id" if missing == spec.eval_dataset_id else "dataset_id"
        raise SpecError(
            f'{param} "{missing}" is not an upload. Send the file to POST /api/v1/datasets, '
            "and use the id in the answer.",
            param,
        )
    return found
