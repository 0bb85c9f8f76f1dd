"""The one object that makes the fast path's changes to a model, and undoes them."""

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch

_ATTRIBUTE = "_fast_path_patches"


class Patches:
    """The changes that the fast path has made to one model. Creating one undoes any earlier ones."""

    def __init__(self, model: torch.nn.Module) -> None:
        remove_patches(model)
        self.model = model
        self.fallbacks: dict[str, None] = {}  # an ordered set of sentences, one for each thing left unfused
        self._undo = ExitStack()
        vars(model)[_ATTRIBUTE] = self

    def set_attribute(self, module: torch.nn.Module, name: str, value: object) -> None:
        """Set an attribute on one module, and not on its class."""
        attributes = vars(module)
        if name in attributes:
            self._undo.callback(attributes.__setitem__, name, attributes[name])
        else:
            self._undo.callback(attributes.pop, name, None)
        attributes[name] = value

    def replace_forward(self, module: torch.nn.Module, forward: Callable[..., Any]) -> None:
        self.set_attribute(module, "forward", forward)

    def set_attention(self, name: str) -> None:
        """Make a transformers model use the attention function that is registered under `name`."""
        model: Any = self.model
        configs = {"": model.config} | {key: getattr(model.config, key) for key in model.config.sub_configs}
        earlier = {key: config._attn_implementation for key, config in configs.items() if config is not None}
        self._undo.callback(model.set_attn_implementation, earlier)
        of_text = {key: name for key in earlier if key != "vision_config"}  # a tower's patches are not packed
        model.set_attn_implementation(earlier | of_text if "vision_config" in earlier else name)

    def wrap_function(self, source: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace a function in a model's source file by `wrapper(original, *args, **kwargs)`.

        Every model of that class calls the same function. So the wrapper must leave the calls of unpatched
        models unchanged, and it stays in place until the last model that uses it is restored.
        """
        if not isinstance(wrapped := getattr(source, name), _WrappedFunction):
            setattr(source, name, wrapped := _WrappedFunction(wrapped, wrapper))
        if self not in wrapped.users:
            wrapped.users.add(self)
            self._undo.callback(self._unwrap_function, source, name, wrapped)

    def _unwrap_function(self, source: ModuleType, name: str, wrapped: "_WrappedFunction") -> None:
        wrapped.users.discard(self)
        if not wrapped.users:
            setattr(source, name, wrapped.original)

    def report_unfused(self, module: torch.nn.Module, reason: str) -> None:
        self.fallbacks[f"{type(module).__name__} is not fused, because {reason}."] = None

    def undo(self) -> None:
        """Restore the model, in the reverse order of the changes."""
        self._undo.close()
        if vars(self.model).get(_ATTRIBUTE) is self:
            del vars(self.model)[_ATTRIBUTE]


class _WrappedFunction:
    def __init__(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self.original, self._wrapper = original, wrapper
        self.users: WeakSet[Patches] = WeakSet()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.original, *args, **kwargs)


def original_function(source: ModuleType, name: str) -> Callable[..., Any] | None:
    """Return a source file's own function, even if it is wrapped, or None if the file has no such name."""
    found = getattr(source, name, None)
    return found.original if isinstance(found, _WrappedFunction) else found


def remove_patches(model: torch.nn.Module) -> None:
    """Undo the fast path's changes to this model, if it has any."""
    if patches := vars(model).get(_ATTRIBUTE):
        patches.undo()
