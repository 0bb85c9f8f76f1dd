"""Turning the kernels' compiled forms on. It is never required: there may be no compiler."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from loraworks.errors import first_line
from loraworks.fast.kernels import KERNELS, Kernel
from loraworks.paths import default_home

_OPTIONS: dict[str, Any] = {"compile_threads": 1}  # a pool of compiler processes would each import torch


def compile_kernels(rehearse: Callable[[], object]) -> str | None:
    """Compile for the layouts that `rehearse` uses. Returns why it could not be done, if so."""
    import torch._dynamo
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch fills this in with a temporary folder as soon as anything imports its compiler.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(default_home() / "cache" / "kernels")
    faults: list[str] = []

    def trying(kernel: Kernel, *arguments: Any) -> Any:
        """A failure must not end the pass, which other ranks may be in too."""
        if not faults:
            try:
                return compiled[kernel](*arguments)
            except torch._dynamo.exc.TorchDynamoException as error:
                faults.append(first_line(getattr(error, "inner_exception", error)))
        return kernel.plain(*arguments)

    compiled = {k: torch.compile(k.plain, dynamic=False, fullgraph=True, options=_OPTIONS) for k in KERNELS}
    for kernel in KERNELS:
        kernel.compiled = partial(trying, kernel)
    with torch._dynamo.config.patch(recompile_limit=64):
        rehearse()
    for kernel in KERNELS:
        kernel.compiled = None if faults else partial(_without_compiling, compiled[kernel])
    return next(iter(faults), None)


def _without_compiling(compiled: Any, *arguments: Any) -> Any:
    """A layout that the rehearsal did not have runs uncompiled: a compiler must not start under a cap."""
    with torch.compiler.set_stance("eager_on_recompile"):
        return compiled(*arguments)


def use_plain_kernels() -> None:
    for kernel in KERNELS:
        kernel.compiled = None
