"""The request for one forward pass through a language model, and its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loraworks.data.records.record import IGNORED
from loraworks.data.tokens.examples import Example
from loraworks.devices.transfers import to_device

# Takes the fp32 logits of some rows, [rows, vocabulary], and which part of all the rows those are. Each row
# of its result must depend on the same row of the logits alone.
OfLogits = Callable[[torch.Tensor, slice], torch.Tensor]


@dataclass(frozen=True)
class RequestedOutputs:
    """Which fields of `ForwardOutput` the caller needs."""

    losses: bool = True
    hidden: bool = False
    routers: bool = False
    logits: bool = False  # at the trained tokens, through `map_logits`
    temperature: float = 1.0  # divides a decoder's logits for `losses`

    def options(self) -> dict[str, bool]:
        return {"output_router_logits": True} if self.routers else {}


@dataclass(frozen=True)
class ForwardOutput:
    """The result of a forward pass. A field that was not requested may be None.

    A row is one position of the flattened micro-batch, whether that is padded or packed.
    """

    losses: Any  # [sequences]: each one's next-token loss, summed
    hidden: Any  # [rows, width]
    routers: Any  # for each layer, [rows, experts]
    rows: Sequence[np.ndarray]  # for each sequence, the row of each of its tokens
    device: torch.device
    correct: Any = None  # [sequences], with `losses`: how many trained tokens were the likeliest token
    # Called with some rows and an `OfLogits`, whose results it joins. The fast path applies that to a chunk
    # of rows at a time, and keeps no logits. If gradients are on, it must give one number for each row.
    map_logits: Any = None
    # With `losses` of a decoder: each trained token's loss, among which padding may add zeros. Their order is
    # the same whenever a path is given the same sequences and request.
    token_losses: Any = None

    def predicting_rows(self, sequences: Sequence[Example]) -> torch.Tensor:
        """Return the row that predicts each trained token, in the order of the sequences."""
        pairs = zip(self.rows, sequences, strict=True)
        return self.row_indices([rows[np.flatnonzero(each.labels[1:] != IGNORED)] for rows, each in pairs])

    def row_indices(self, rows: Sequence[np.ndarray]) -> torch.Tensor:
        """Join lists of rows into one index on the device."""
        return to_device(np.concatenate([np.empty(0, np.int64), *rows]), self.device)
