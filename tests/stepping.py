"""One step of a job from random weights, for tests to set beside a reference's."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from loraworks.engine.reporting import Reporting
from loraworks.engine.stepper import Stepper
from loraworks.memory.tuner import Plan
from loraworks.ranks.group import ALONE
from loraworks.run.recipes import recipe_of
from loraworks.run.setup import Setup
from loraworks.spec import Spec


@contextmanager
def ready(settings, tokens=64, checkpointed=0):
    """The data is in file order. `shake` moves what is trained off its start, where B is zero."""
    spec = Spec.parse(settings | {"eval_fraction": 0, "max_grad_norm": 0})
    setup = Setup(spec, partial(recipe_of, {}), Reporting(lambda progress: None), ALONE)
    with setup.loaded() as loaded:
        task = loaded.task
        stepper = Stepper(setup.spec, task, loaded.meter, ALONE, Plan(tokens, checkpointed, 0, 0, ""))
        numbers = list(range(setup.recipe.trained_on))
        task.prepare(lambda: numbers, partial(stepper.summing, between=lambda: None), {})

        def shake(size=0.05):
            generator = torch.Generator().manual_seed(1)
            for parameter in task.parameters.values():
                parameter.data += size * torch.randn(parameter.shape, generator=generator)

        def step():
            gradients = {}
            with stepper.optimizer.register_step_pre_hook(
                lambda *_: gradients.update(
                    {n: p.grad.clone() for n, p in task.parameters.items() if p.grad is not None}
                )
            ):
                result = stepper.step(numbers, 1, 0.0, lambda: None)
            return SimpleNamespace(loss=result.loss, measures=result.measures, gradients=gradients)

        yield SimpleNamespace(task=task, shake=shake, step=step, fast=loaded.fast_path, notes=setup.notes)


def copy_into(reference, task):
    """The reference must train just the same tensors, the heads apart."""
    theirs = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    assert theirs.keys() == {name for name in task.parameters if not name.startswith("heads.")}
    for name, parameter in theirs.items():
        assert parameter.shape == task.parameters[name].shape
        parameter.data = task.parameters[name].detach().clone()
    return theirs


def assert_agrees(ours, loss, parameters, tolerance=2e-4):
    loss.backward()
    assert ours.loss == pytest.approx(loss.item(), rel=tolerance)
    theirs = {name: p.grad for name, p in parameters.items() if p.grad is not None}
    assert ours.gradients.keys() == theirs.keys()
    floor = 1e-3 * max(gradient.norm() for gradient in theirs.values())  # a key's bias has none at all
    for name, gradient in theirs.items():
        assert (ours.gradients[name] - gradient).norm() <= tolerance * max(gradient.norm(), floor), name
