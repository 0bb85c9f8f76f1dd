"""Turning the kernels' compiled forms on: our C++ on a CPU, and `torch.compile`'s elsewhere.

They are on for the whole process, and never required: there may be no compiler.
"""

import ctypes
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from loraworks.errors import first_line
from loraworks.fast.kernels import KERNELS, Kernel
from loraworks.fast.native import library
from loraworks.fast.native.rows import Rows
from loraworks.paths import kernel_cache
from loraworks.spec import Spec

_OPTIONS: dict[str, Any] = {"compile_threads": 1}  # a pool of compiler processes would each import torch
_FROM_WIDTH = 256  # on a narrower model, calling a compiled kernel costs more than it saves

_native: dict[torch.dtype, ctypes.CDLL] = {}


def is_wanted(spec: Spec, config: Any) -> bool:
    return config.get_text_config().hidden_size >= _FROM_WIDTH if spec.compile == "auto" else spec.compile


def native_library(dtype: torch.dtype) -> ctypes.CDLL | None:
    return _native.get(dtype)


def use_native_kernels(dtype: torch.dtype) -> str | None:
    """Returns why it could not be done, if so."""
    try:
        _native[dtype] = library.load(dtype)
    except library.Unavailable as error:
        return str(error)
    for kernel in KERNELS:
        kernel.compiled = getattr(Rows(_native[dtype], dtype), kernel.plain.__name__)
    return None


def compile_kernels(rehearse: Callable[[], object]) -> str | None:
    """Compile for the layouts that `rehearse` uses. Returns why it could not be done, if so."""
    import torch._dynamo
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # torch fills this in with a temporary folder as soon as anything imports its compiler.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(kernel_cache())
    faults: list[str] = []

    def trying(kernel: Kernel, *arguments: Any) -> Any:
        """A failure must not end the pass, which other ranks may be in too."""
        try:
            return None if faults else _for_any_rows(kernel, compiled[kernel], *arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            faults.append(first_line(getattr(error, "inner_exception", error)))
            return None

    def without_compiling(kernel: Kernel, *arguments: Any) -> Any:
        """A layout that the rehearsal did not have runs uncompiled: a compiler must not start under a cap."""
        with torch.compiler.set_stance("eager_on_recompile"):
            return _for_any_rows(kernel, compiled[kernel], *arguments)

    compiled = {k: torch.compile(k.plain, dynamic=False, fullgraph=True, options=_OPTIONS) for k in KERNELS}
    for kernel in KERNELS:
        kernel.compiled = partial(trying, kernel)
    with torch._dynamo.config.patch(recompile_limit=64):
        rehearse()
    for kernel in KERNELS:
        kernel.compiled = None if faults else partial(without_compiling, kernel)
    return next(iter(faults), None)


def _for_any_rows(kernel: Kernel, compiled: Any, *arguments: Any) -> Any:
    if len(arguments[0]) < 2:
        return None
    # Detached, so that one compilation serves whether or not a tensor has a gradient.
    given = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
    for tensor in given[: kernel.by_row]:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return compiled(*given)


def use_plain_kernels() -> None:
    _native.clear()
    for kernel in KERNELS:
        kernel.compiled = None
