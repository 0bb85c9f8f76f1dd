"""Fine-tune a model from a spec.

The names in `__all__` are the library's public surface. Every submodule is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from loraworks.errors import DataError, DoesNotFitError, LoraworksError, ModelError, SpecError
from loraworks.spec import Spec

if TYPE_CHECKING:
    from loraworks.export.loading import load
    from loraworks.export.merge import merge
    from loraworks.run import plan, train, train_module

__all__ = [
    "DataError",
    "DoesNotFitError",
    "LoraworksError",
    "ModelError",
    "Spec",
    "SpecError",
    "load",
    "merge",
    "plan",
    "train",
    "train_module",
]

# These need torch, which takes seconds to import and which the API process must never load.
_LATE = {
    "load": "export.loading",
    "merge": "export.merge",
    "plan": "run",
    "train": "run",
    "train_module": "run",
}


def __getattr__(name: str) -> Any:
    if name in _LATE:
        return getattr(import_module(f"loraworks.{_LATE[name]}"), name)
    raise AttributeError(f"module 'loraworks' has no attribute {name!r}")
