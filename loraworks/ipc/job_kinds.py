"""The table of job kinds. It has all that the API and the worker need to know about a kind.

`loraworks/jobs/<name>.py` runs the kind of that name.
"""

from dataclasses import dataclass

from loraworks.formats import outputs


@dataclass(frozen=True)
class JobKind:
    """What a kind of job reads, needs and writes."""

    name: str  # it is stored in the database, so it never changes
    # A follow-up job starts from a completed project's result. It is listed at /projects/{id}/jobs, and
    # its files are the project's artifacts under the job's id.
    is_follow_up: bool = False
    # Which of the spec's files the job opens. The others are not fetched, and may be long gone.
    reads_datasets: bool = True
    reads_evaluations: bool = True
    # A folder within the job's output that is served only once the job has completed, and that is deleted
    # if the job fails or is cancelled. The job is told to write there.
    result_folder: str = ""
    uses_all_devices: bool = False  # whether it runs as one rank for each of the spec's `num_devices`
    loads_model: bool = True  # whether it needs the libraries that take seconds to import
    writes_own_log: bool = False

    @property
    def unread_settings(self) -> tuple[str, ...]:
        """The prefixes of the settings whose paths this kind never opens."""
        return (
            *(["initial_adapter", "teacher_model"] if self.is_follow_up else []),
            *([] if self.reads_datasets else ["dataset", "eval_dataset", "class_dataset"]),
            *([] if self.reads_evaluations else ["evaluations", "grader"]),
        )


JOB_KINDS: dict[str, JobKind] = {}


def _add(kind: JobKind) -> JobKind:
    return JOB_KINDS.setdefault(kind.name, kind)


TRAIN = _add(JobKind("train", uses_all_devices=True, writes_own_log=True))
PLAN = _add(JobKind("plan", uses_all_devices=True))
DATA_REPORT = _add(JobKind("data_report", loads_model=False))
EVALUATE = _add(JobKind("evaluate", is_follow_up=True, reads_datasets=False))
MERGE = _add(
    JobKind(
        "merge",
        is_follow_up=True,
        reads_datasets=False,
        reads_evaluations=False,
        result_folder=outputs.MERGED,
    )
)
PREDICT = _add(JobKind("predict", is_follow_up=True, reads_evaluations=False))
PREDICT_BASE = _add(JobKind("predict_base", reads_evaluations=False))
EXPORT = _add(
    JobKind(
        "export", is_follow_up=True, reads_datasets=False, reads_evaluations=False, result_folder=outputs.GGUF
    )
)
