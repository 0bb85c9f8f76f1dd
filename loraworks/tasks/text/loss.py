"""A language model's loss: one forward pass, read by each of the run's objectives."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module

from loraworks.data.prepare import PreparedData
from loraworks.data.tokens.examples import Example, sequences_of
from loraworks.engine.task import Loss, SumOverExamples, Sums
from loraworks.evaluation.intervals import perplexity
from loraworks.fast.forward import RequestedOutputs
from loraworks.formats.stored import Metrics
from loraworks.inference.text_model import TextModel
from loraworks.spec import Spec
from loraworks.spec.objectives import OBJECTIVES
from loraworks.tasks.text.memory import TextMemory
from loraworks.tasks.text.objectives import head_loss, next_token, router
from loraworks.tasks.text.objectives.base import Objective


def _terms(spec: Spec, data: PreparedData, model: TextModel) -> list[Objective]:
    """Return the terms of the spec's objective, and those that other settings add."""
    module = OBJECTIVES[spec.objective].module
    own = [import_module(f"loraworks.tasks.text.objectives.{module}")] if module else []
    modules = [next_token, *own, head_loss, router]
    return [term for each in modules for term in each.objectives(spec, data, model)]


class TextLoss(Loss):
    """Names an objective's loss after the objective, and its other sums `<objective>/<sum>`."""

    def __init__(self, spec: Spec, data: PreparedData, model: TextModel, memory: TextMemory) -> None:
        self._model, self._memory = model, memory
        self.objectives = _terms(spec, data, model)
        self.weights = {objective.name: objective.weight for objective in self.objectives}
        needs = [objective.needs for objective in self.objectives]
        self._needs = RequestedOutputs(
            losses=any(each.losses for each in needs),
            hidden=any(each.hidden for each in needs),
            routers=any(each.routers for each in needs),
            logits=any(each.logits for each in needs),
            temperature=next((each.temperature for each in needs if each.temperature != 1), 1),
        )

    def counts(self, examples: Sequence[Example]) -> dict[str, int]:
        return {objective.name: objective.count(examples) for objective in self.objectives}

    def sums(self, examples: Sequence[Example], step: int | None) -> Sums:
        self._memory.wait_for_offloading()
        sequences = sequences_of(examples)
        for objective in self.objectives:
            objective.before_forward(sequences, self._needs)
        output = self._model.path.run(sequences, step, self._needs)
        return {
            objective.name if key == "loss" else f"{objective.name}/{key}": value
            for objective in self.objectives
            for key, value in objective.sums(output, examples).items()
        }

    def learns_from(self, example: Example) -> bool:
        return any(objective.learns_from(example) for objective in self.objectives)

    def metrics(self, sums: Sums, counts: Mapping[str, int], held_out: bool) -> Metrics:
        losses = super().metrics(sums, counts, held_out)
        metrics = dict(losses) if len(self.weights) > 1 else {}  # a single term would repeat the total
        for objective in self.objectives:
            if count := counts[objective.name]:
                prefix = f"{objective.name}/"
                own = {
                    key.removeprefix(prefix): value for key, value in sums.items() if key.startswith(prefix)
                }
                metrics |= {
                    f"{name}/{objective.name}": v for name, v in objective.metrics(own, count).items()
                }
        if held_out and (loss := losses.get(f"loss/{next_token.NEXT_TOKEN}")) is not None:
            metrics["perplexity"] = perplexity(loss)
        return metrics

    def precompute(
        self, numbers: Callable[[], Sequence[int]], sum_over: SumOverExamples, restored: Sums
    ) -> Sums:
        return {
            name: tensor
            for objective in self.objectives
            for name, tensor in objective.precompute(numbers, sum_over, restored).items()
        }

    def survey(self, numbers: Sequence[int], sum_over: SumOverExamples) -> None:
        for objective in self.objectives:
            objective.survey(numbers, sum_over)

    def unchanged_weights(self) -> AbstractContextManager[None]:
        if any(objective.changes_weights for objective in self.objectives):
            return nullcontext()
        return self._model.path.unchanged_weights()
