"""Fine-tune a model from a spec.

The names in `__all__` are the library's public surface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loraworks.errors import DataError, DoesNotFitError, LoraworksError, ModelError, SpecError
from loraworks.spec import Spec

if TYPE_CHECKING:
    from loraworks.run import plan, train

__all__ = [
    "DataError",
    "DoesNotFitError",
    "LoraworksError",
    "ModelError",
    "Spec",
    "SpecError",
    "plan",
    "train",
]


def __getattr__(name: str) -> Any:
    # These need torch, which takes seconds to import and which the API process must never load.
    if name in ("plan", "train"):
        return getattr(import_module("loraworks.run"), name)
    raise AttributeError(f"module 'loraworks' has no attribute {name!r}")
