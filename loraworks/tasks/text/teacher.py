"""Checking a distillation job's teacher, and running it over the data before the student is loaded."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from loraworks.data.prepare import PreparedData
from loraworks.data.tensor_cache import MAX_BYTES, is_whole
from loraworks.data.tokens.examples import Example
from loraworks.devices.meters import MemoryMeter
from loraworks.devices.selection import PRECISIONS
from loraworks.distributed.group import Ranks
from loraworks.errors import DataError, ModelError
from loraworks.fast.backend import backend_for
from loraworks.fast.check import choose_path
from loraworks.fast.forward import RequestedOutputs
from loraworks.fast.parts import Part
from loraworks.fast.path import ForwardPath, PlainPath
from loraworks.hub.teacher import teacher_as_base
from loraworks.hub.vocabulary import Vocabulary, load_config, load_vocabulary
from loraworks.memory.insufficient import teacher_does_not_fit
from loraworks.models.base import load_base
from loraworks.models.dropout import DropoutContext
from loraworks.models.kept_base import KeptBase
from loraworks.models.multimodal import text_stack
from loraworks.spec import ResolvedSpec, Spec
from loraworks.system.sizes import format_size
from loraworks.tasks.text.settings import frozen_weight_bytes
from loraworks.tasks.text.teacher_logits import TeacherLogits, TopLogits, log_probabilities_of, top_k
from loraworks.tasks.text.tracing import from_sizes

log = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS = 1024  # it is not measured, so that the logits do not depend on the machine's memory
_LOGITS = RequestedOutputs(losses=False, logits=True)


def check_teacher(spec: Spec, data: PreparedData, numbers: Sequence[int]) -> None:
    """Refuse a teacher that cannot read the student's tokens. No weights are loaded."""
    if data.has_pictures:
        raise DataError(
            "teacher_model cannot go with pictures, because a teacher would make other tokens of them. Have "
            "it write the answers with `loraworks predict`, and train on those.",
            "teacher_model",
        )
    with teacher_as_base(spec) as teacher:
        vocabulary = load_vocabulary(teacher.base_reference)
    name, longest = f'teacher_model "{spec.teacher_model}"', int(data.lengths.max())
    if vocabulary.architecture != "decoder":
        raise ModelError(f"{name} is not a decoder. Use one, as base_model is.", "teacher_model")
    if difference := _difference(vocabulary, data.vocabulary):
        raise ModelError(
            f'{name} has another vocabulary than base_model "{spec.base_model}": {difference}. Use a teacher '
            "of the same family, or have this one write the answers with `loraworks predict`, and train on "
            "those.",
            "teacher_model",
        )
    if vocabulary.context and longest > vocabulary.context:
        raise ModelError(
            f"{name} takes at most {vocabulary.context} tokens, and the longest example has {longest}. Set "
            f"max_seq_length={vocabulary.context}.",
            "teacher_model",
        )
    if (size := int(data.trained[numbers].sum()) * (8 * top_k(spec, data) + 4)) > MAX_BYTES:
        raise DataError(
            f"The teacher's logits would take {format_size(size)} on disk, and the limit is "
            f"{format_size(MAX_BYTES)}. Lower teacher_top_k, or use less data.",
            "teacher_top_k",
        )


def _difference(teacher: Vocabulary, student: Vocabulary) -> str | None:
    theirs, ours = (
        {i: text for text, i in each.tokenizer.get_vocab().items()} for each in (teacher, student)
    )
    if theirs == ours:
        return None
    first = min(i for i in theirs.keys() | ours.keys() if theirs.get(i) != ours.get(i))
    one, other = (ascii(each[first][:40]) if first in each else "missing" for each in (theirs, ours))
    return f"they have {len(theirs):,} and {len(ours):,} tokens, and token {first} is {one} against {other}"


def teacher_bytes(spec: Spec, dtype: torch.dtype, longest: int) -> tuple[int, int]:
    """Estimate the memory of the teacher's weights, and that of its activations, of which it keeps none."""
    with teacher_as_base(spec) as teacher:
        config = load_config(teacher.base_reference)
        parts = frozenset({Part.CHUNKED_LOSS} if spec.fast_path else ())
        activations = from_sizes(config, dtype, max(longest, _MICRO_BATCH_TOKENS), parts)
        return frozen_weight_bytes(teacher, config, dtype), activations.temporary


@dataclass(frozen=True)
class TeacherPass:
    """Runs the teacher on the numbered examples. Ranks share the work, and each gets every result."""

    spec: ResolvedSpec
    data: PreparedData
    numbers: Sequence[int]
    meter: MemoryMeter
    ranks: Ranks
    check_stop: Callable[[], None]
    kept_base: KeptBase | None  # the student of a sweep's earlier trial

    def fill_cache(self) -> None:
        """Compute the entries that any rank lacks. If there are none, the teacher is not loaded."""
        stored = TeacherLogits(self.spec, self.data, self.numbers)
        with stored.cache.filling():
            whole = self.ranks.all_gather([is_whole(path) for path, _ in stored.entries])
            missing = [entry for entry, *has in zip(stored.entries, *whole, strict=True) if not all(has)]
            if not missing:
                log.info("The teacher's logits are in the cache.")
                return
            count = sum(len(numbers) for _, numbers in missing)
            log.info("Computing the teacher's logits for %d of %d examples.", count, len(self.numbers))

            def fill(path: ForwardPath) -> float:
                for done, (entry, numbers) in enumerate(missing, 1):
                    stored.write(entry, self._top_logits(path, list(map(self.data.example, numbers))))
                    if done % max(1, len(missing) // 10) == 0:
                        log.info("The teacher has done %d%%.", 100 * done // len(missing))
                return 0

            self._with_teacher(fill)

    def probe(self) -> float:
        """Run the teacher on the longest examples only, and return the seconds that all would take."""
        longest = _micro_batches(self.data.longest(64))[0]

        def timed(path: ForwardPath) -> float:
            started = time.monotonic()
            self._top_logits(path, longest)
            return time.monotonic() - started

        share = sum(len(each.ids) for each in longest) / int(self.data.lengths[self.numbers].sum())
        return self.ranks.all_reduce_max(self._with_teacher(timed)) / share / self.ranks.size

    def _with_teacher(self, work: Callable[[ForwardPath], float]) -> float:
        """Load the teacher, return `work` on it, and free its memory."""
        spec, meter, dtype = self.spec, self.meter, PRECISIONS[self.spec.mixed_precision]
        if self.kept_base:
            self.kept_base.drop()
            meter.release()
        used = int(self.ranks.all_reduce_max(meter.used()))
        weights, activations = teacher_bytes(spec, dtype, int(self.data.lengths.max()))
        result = None
        if used + weights <= meter.budget:
            result = self.ranks.unless_out_of_memory(lambda: work(self._load(dtype)))
        meter.release()
        if result is None:
            raise teacher_does_not_fit(spec, meter, used + weights + activations)
        return result

    def _load(self, dtype: torch.dtype) -> ForwardPath:
        spec, meter = self.spec, self.meter
        with teacher_as_base(spec) as teacher:
            config = load_config(teacher.base_reference)
            # This is outside the memory limit, which would also count the mapped files.
            model = load_base(teacher.base_reference, config, meter.device, dtype, teacher.quantization)
        meter.release()
        plain = PlainPath(model.requires_grad_(False).eval(), DropoutContext(0), dtype)
        small = next((each for each in text_stack(model).parameters() if each.ndim == 1), None)
        if not spec.fast_path or small is None:
            return plain
        small.requires_grad_()  # the fast path's check compares gradients, so it needs one
        backend = backend_for(spec, config, meter.device, dtype)
        return meter.within_limit(lambda: choose_path(plain, self.data.longest(2), backend))[0]

    def _top_logits(self, path: ForwardPath, examples: list[Example]) -> list[TopLogits]:
        ranks, micro_batches, found = self.ranks, _micro_batches(examples), dict[int, TopLogits]()
        for first in range(0, len(micro_batches), ranks.size):
            self.check_stop()
            own = micro_batches[first + ranks.info.rank :][:1]
            result = self.meter.within_limit(partial(self._run, path, own[0])) if own else {}
            for each in ranks.all_gather(result):
                found |= each
        return [found[example.number] for example in examples]

    @torch.no_grad()
    def _run(self, path: ForwardPath, examples: list[Example]) -> dict[int, TopLogits]:
        output, k = path.run(examples, None, _LOGITS), top_k(self.spec, self.data)
        tokens: list[torch.Tensor] = []

        def of_chunk(logits: torch.Tensor, _: slice) -> torch.Tensor:
            # Models of one family may pad their embeddings to different sizes.
            logits = logits[:, : self.data.vocabulary.size] / self.spec.distill_temperature
            tokens.append(logits.topk(k).indices)
            return log_probabilities_of(tokens[-1], logits)

        values = output.map_logits(output.predicting_rows(examples), of_chunk).cpu()
        self.meter.sample()
        if not values.isfinite().all():
            raise ModelError(
                f'teacher_model "{self.spec.teacher_model}" gives logits that are NaN or infinite. Set '
                "mixed_precision to bf16 or no.",
                "teacher_model",
            )
        sizes = [example.trained_tokens for example in examples]
        parts = zip(examples, torch.cat(tokens).cpu().split(sizes), values.split(sizes), strict=True)
        return {example.number: TopLogits(ids.clone(), own.clone()) for example, ids, own in parts}


def _micro_batches(examples: list[Example]) -> list[list[Example]]:
    """Put examples of like length together, so that a micro-batch is within its size even if it is padded."""
    found: list[list[Example]] = []
    for example in sorted(examples, key=lambda each: len(each.ids), reverse=True):
        if not found or (len(found[-1]) + 1) * len(found[-1][0].ids) > _MICRO_BATCH_TOKENS:
            found.append([])
        found[-1].append(example)
    return found
