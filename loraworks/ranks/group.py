"""What the processes of a job do together. `Ranks` is the form for one process, and `Several` for more.

Every rank must make the same calls in the same order. So whatever a branch depends on, be it a
clock, a measurement or an order to stop, goes through `most` or `from_first` before it is used.
"""

import atexit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from loraworks.engine.reporting import Stopped
from loraworks.errors import CrashError, LoraworksError, TrainingError, first_line
from loraworks.memory.exhaustion import is_out_of_memory, unless_out_of_memory
from loraworks.models.devices import choose_device
from loraworks.ranks.place import Place, place_under_torchrun
from loraworks.spec import Spec

T = TypeVar("T")

_WELL, _OUT_OF_MEMORY, _FAILED = range(3)
_BUCKET_NUMBERS = 2**24  # gradients are sent so many at a time, since a whole model's would be held twice


class Ranks:
    place = Place()
    ran_out_here = True  # whether it was this rank that made `fitting` give None

    @property
    def size(self) -> int:
        return self.place.size

    @property
    def first(self) -> bool:
        """The first rank alone reads and writes the output folder."""
        return self.place.rank == 0

    def most(self, value: float) -> float:
        return value

    def gather(self, value: T) -> list[T]:
        return [value]

    def from_first(self, work: Callable[[], T]) -> T:
        """Only the first rank does the work. All get its result."""
        return work()

    def sum_gradients(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        pass

    def fitting(self, work: Callable[[], T]) -> T | None:
        """`work()`, or None on every rank if memory ran out on any."""
        return unless_out_of_memory(work)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Goes around a whole job, so that an error on one rank is raised on all."""
        yield

    def share(self, examples: Sequence[T], length: Callable[[T], int]) -> list[T]:
        """This rank's examples, which may be none. The longest go first, each to the rank with least."""
        if self.size == 1:
            return list(examples)
        loads, own = [0] * self.size, []
        for example in sorted(examples, key=length, reverse=True):
            rank = loads.index(min(loads))
            loads[rank] += length(example)
            if rank == self.place.rank:
                own.append(example)
        return own


ALONE = Ranks()


class _OutOfMemoryElsewhere(MemoryError):
    pass


class Several(Ranks):
    """A rank that fails in the middle of a pass would leave the others waiting in a collective.

    So each collective starts with a roll call, of two numbers on the CPU. A rank that has failed
    answers the next one with its trouble, whichever collective that belongs to, and all the others
    raise there. That keeps the process group whole, and work can be redone in the same processes.
    """

    def __init__(self, place: Place, roll: dist.ProcessGroup) -> None:
        self.place, self._roll = place, roll
        self._over = False

    def _answer(self, trouble: int, value: float = 0, error: LoraworksError | None = None) -> float:
        answers = torch.tensor([trouble, value], dtype=torch.float64)
        with self.talking():
            dist.all_reduce(answers, dist.ReduceOp.MAX, self._roll)
        worst, most = answers.tolist()
        if worst == _FAILED:
            self._over = True
            first_error = next(filter(None, self._exchange(error)))
            if not error:
                raise first_error
        elif worst == _OUT_OF_MEMORY and trouble == _WELL:
            raise _OutOfMemoryElsewhere
        return most

    def _exchange(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        with self.talking():
            dist.all_gather_object(values, value, self._roll)
        return values

    @contextmanager
    def talking(self) -> Iterator[None]:
        """After a collective has failed, the ranks are out of step for good."""
        try:
            yield
        except RuntimeError as error:
            self._over = True
            raise CrashError(
                f"Rank {self.place.rank} lost contact with the others, so one has died or cannot be "
                "reached. Resume the run to go on from its last checkpoint."
            ) from error

    def roll_call(self) -> None:
        self._answer(_WELL)

    def most(self, value: float) -> float:
        return self._answer(_WELL, value)

    def gather(self, value: T) -> list[T]:
        self.roll_call()
        return self._exchange(value)

    def from_first(self, work: Callable[[], T]) -> T:
        box: list[Any] = [work() if self.first else None]
        self.roll_call()
        with self.talking():
            dist.broadcast_object_list(box, 0, self._roll, torch.device("cpu"))
        return box[0]

    def sum_gradients(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        # AdamW leaves a parameter with no gradient alone, so one that no rank used must keep none.
        used = self.gather([parameter.grad is not None for parameter in parameters])
        buckets: list[list[torch.Tensor]] = [[]]
        size = 0
        for parameter, *users in zip(parameters, *used, strict=True):
            if any(users):
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                if size >= _BUCKET_NUMBERS:
                    buckets, size = [*buckets, []], 0
                buckets[-1].append(parameter.grad)
                size += parameter.numel()
        for bucket in filter(None, buckets):
            flat = torch.cat([gradient.flatten() for gradient in bucket])
            self.roll_call()
            with self.talking():
                dist.all_reduce(flat)
            for own, summed in zip(
                bucket, flat.split([gradient.numel() for gradient in bucket]), strict=True
            ):
                own.copy_(summed.view_as(own))

    def fitting(self, work: Callable[[], T]) -> T | None:
        self.roll_call()  # so that trouble from before is not taken for this work's
        try:
            result = work()
            self.roll_call()
            return result
        except Exception as error:
            if self._over or not is_out_of_memory(error):
                raise
            self.ran_out_here = not isinstance(error, _OutOfMemoryElsewhere)
        if self.ran_out_here:  # only now, when the exception has let go of its tensors
            self._answer(_OUT_OF_MEMORY)
        return None

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._over:
                self._answer(_FAILED, error=self._for_the_others(error))
            raise
        except Stopped:
            self.roll_call()  # the first rank may yet fail to write its checkpoint
            raise
        self.roll_call()

    def _for_the_others(self, error: Exception) -> LoraworksError:
        if isinstance(error, LoraworksError):
            return error
        return TrainingError(
            f"Rank {self.place.rank} failed with {type(error).__name__}: {first_line(error)}. "
            "Its log has the traceback."
        )


def join(spec: Spec) -> Ranks:
    """The ranks that torchrun started, or this process alone."""
    place = place_under_torchrun()
    if place.size == 1:
        return ALONE
    device = choose_device(spec, place)
    if not dist.is_initialized():
        on_gpu = device.type == "cuda"
        dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
        atexit.register(dist.destroy_process_group)
    return Several(place, _roll_group())


@cache
def _roll_group() -> dist.ProcessGroup:
    """On the CPU, where an answer needs no device memory and does not wait for a GPU's queued work."""
    return dist.new_group(backend="gloo")
