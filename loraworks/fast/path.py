"""The two ways of running a micro-batch through a language model: the plain path and the fast path."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from transformers import PreTrainedModel

from loraworks.data.records.record import IGNORED
from loraworks.data.tokens.examples import Example, sequences_of
from loraworks.data.tokens.pictures import merged
from loraworks.devices.transfers import to_device
from loraworks.fast.attention import hook
from loraworks.fast.backend import Backend
from loraworks.fast.forward import ForwardOutput, OfLogits, RequestedOutputs
from loraworks.fast.layers import is_adapted
from loraworks.fast.lora import fuse_lora_layers
from loraworks.fast.loss import OutputHead, token_losses
from loraworks.fast.mlp import MlpOptions, fuse_mlps
from loraworks.fast.norms import fuse_norms
from loraworks.fast.packing import TrainedTokens, pack, row_count, without_tail
from loraworks.fast.parts import NO_PARTS, Part, Parts, possible_parts
from loraworks.fast.patches import Patches, remove_patches
from loraworks.fast.positions import position_ids, scale_queries_by_position
from loraworks.fast.projection import Workspace
from loraworks.fast.recurrent.hook import separate_recurrent_layers
from loraworks.fast.rotary import fuse_rotary
from loraworks.hub.vocabulary import architecture
from loraworks.models.base import layers_of, unwrapped
from loraworks.models.dropout import DropoutContext
from loraworks.models.multimodal import text_stack
from loraworks.models.picture_inputs import embedder, sees_pictures_whole, showing_packed, showing_padded


def token_count(examples: Sequence[Example], parts: Parts) -> int:
    """Return the tokens that go through the model in one micro-batch of these, padding included."""
    sequences = sequences_of(examples)
    if Part.PACKING in parts:
        return row_count(sequences, Part.PREFIX_SHARING in parts)
    return len(sequences) * max(len(each.ids) for each in sequences)


def joins_projections(has_dropout: bool, on_accelerator: bool) -> bool:
    """Say whether sibling layers share one matmul.

    With dropout a CPU keeps them apart, as joining would change the rounding of runs that are stored.
    """
    return on_accelerator or not has_dropout


class ForwardPath(ABC):
    """A way of running sequences through a model. Its `activate` must be called before its `run`."""

    parts: Parts = NO_PARTS
    _head: OutputHead | None = None  # computes the loss in chunks. Without it, the model gives all logits.

    def __init__(
        self, model: PeftModel | PreTrainedModel, dropout: DropoutContext, dtype: torch.dtype
    ) -> None:
        self.model, self.dropout, self.dtype = model, dropout, dtype
        self._base = unwrapped(model)
        self._kind, self._backbone = architecture(self._base.config), text_stack(self._base)

    @abstractmethod
    def activate(self) -> None:
        """Patch the model for this path, and undo the patches of any other."""

    @abstractmethod
    def run(
        self, sequences: Sequence[Example], step: int | None, requested: RequestedOutputs
    ) -> ForwardOutput:
        """Run one micro-batch forward. `step` seeds dropout, which is off if it is None."""

    @abstractmethod
    def for_model(self, model: PeftModel | PreTrainedModel, dropout: DropoutContext) -> "ForwardPath":
        """Return the same path for another model of the same class, such as the base without its adapter."""

    def cost(self, examples: Sequence[Example]) -> int:
        return token_count(examples, self.parts)

    def summed_loss(self, examples: Sequence[Example], step: int | None) -> torch.Tensor:
        return self.run(sequences_of(examples), step, RequestedOutputs()).losses.sum()

    def unchanged_weights(self) -> AbstractContextManager[None]:
        """Return a context in which no weight changes, so that micro-batches can share casts of them."""
        return nullcontext()

    def autocast(self) -> AbstractContextManager[Any]:
        exact = self.dtype == torch.float32 or self._base.device.type == "meta"
        return nullcontext() if exact else torch.autocast(self._base.device.type, self.dtype)

    def _call_model(self, inputs: dict[str, Any], requested: RequestedOutputs) -> tuple[Any, Any, Any]:
        """Return logits, [rows, vocabulary], hidden states, [rows, width], and router logits, or Nones."""
        inputs = inputs | requested.options() | ({"use_cache": False} if self._kind == "decoder" else {})
        if (requested.losses or requested.logits) and not self._head:
            output = self.model(**inputs, output_hidden_states=requested.hidden)
            logits = output.logits.flatten(0, 1)
            hidden = output.hidden_states[-1].flatten(0, 1) if requested.hidden else None
        else:
            output = self._backbone(**inputs)
            logits, hidden = None, output.last_hidden_state.flatten(0, 1)
        return logits, hidden, output.router_logits if requested.routers else None

    def _map_logits(self, logits: Any, hidden: Any, rows: torch.Tensor, function: OfLogits) -> torch.Tensor:
        if not self._head:
            return function(logits.index_select(0, rows).float(), slice(None))
        with self.autocast():
            return self._head.map_logits(hidden.index_select(0, rows), function)

    def _run_padded(
        self, sequences: Sequence[Example], step: int | None, requested: RequestedOutputs
    ) -> ForwardOutput:
        if self._kind == "encoder_decoder":
            return self._run_encoder_decoder(sequences, step)
        width = self._start_dropout(sequences, [len(each.ids) for each in sequences], step)
        ids, mask = self._padded([each.ids.clip(0) for each in sequences], width)
        rows = [np.arange(len(each.ids)) + index * width for index, each in enumerate(sequences)]
        losses = correct = by_token = None
        with self.autocast(), self._showing_pictures(sequences, width):
            logits, hidden, routers = self._call_model({"input_ids": ids, "attention_mask": mask}, requested)
            if requested.losses and self._head:
                trained = TrainedTokens.of(zip(range(len(rows)), sequences, rows, strict=True), ids.device)
                by_token, right = self._head.at_temperature(requested.temperature).losses(hidden, trained)
                losses, correct = (trained.summed(each, len(sequences)) for each in (by_token, right))
        if requested.losses and logits is not None:
            targets, _ = self._padded([each.labels[1:] for each in sequences], width, IGNORED)
            losses, correct, by_token = _padded_losses(_tempered(logits, requested), targets)
        map_logits = partial(self._map_logits, logits, hidden) if requested.logits else None
        return ForwardOutput(losses, hidden, routers, rows, ids.device, correct, map_logits, by_token)

    def _showing_pictures(self, sequences: Sequence[Example], width: int) -> AbstractContextManager[Any]:
        if not (pictures := merged(each.pictures for each in sequences)):
            return nullcontext()
        ids, mask = _right_padded([each.ids for each in sequences], width)
        return showing_padded(self._base, ids, mask, width, pictures, embedder(self._base, pictures))

    def _run_encoder_decoder(self, sequences: Sequence[Example], step: int | None) -> ForwardOutput:
        # A memory probe's sequence has no untrained source, so it is cut in half.
        cuts = [int((e.labels != IGNORED).argmax()) or max(1, len(e.ids) // 2) for e in sequences]
        sources, targets = zip(
            *(np.split(e.ids, [cut]) for e, cut in zip(sequences, cuts, strict=True)), strict=True
        )
        lengths = [max(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
        width = self._start_dropout(sequences, lengths, step)
        # Dropout finds an example by its rows, so it needs both sides padded to one width.
        widths = [width if self.dropout.drops else max(map(len, side)) for side in (sources, targets)]
        (ids, mask), (labels, _) = self._padded(sources, widths[0]), self._padded(targets, widths[1], IGNORED)
        decoder_ids = self._base.prepare_decoder_input_ids_from_labels(labels)
        with self.autocast():
            output = self._base(
                input_ids=ids, attention_mask=mask, decoder_input_ids=decoder_ids, use_cache=False
            )
        losses, correct, _ = _padded_losses(output.logits.flatten(0, 1), labels)
        return ForwardOutput(losses, None, None, [], ids.device, correct)

    def _start_dropout(self, sequences: Sequence[Example], lengths: list[int], step: int | None) -> int:
        """Tell dropout where each sequence lies in a padded batch, and return the batch's width."""
        width = max(lengths)
        places = [(each.number, row * width, lengths[row]) for row, each in enumerate(sequences)]
        self.dropout.start(step, width * len(sequences), places)
        return width

    def _padded(
        self, rows: Sequence[np.ndarray], width: int, value: int = 0
    ) -> tuple[torch.Tensor, torch.Tensor]:
        padded, mask = _right_padded(rows, width, value)
        return to_device(padded, self._base.device), to_device(mask, self._base.device)


def _right_padded(rows: Sequence[np.ndarray], width: int, value: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Right-pad rows to `width`; return the ids and the attention mask."""
    padded = np.stack([np.pad(row, (0, width - len(row)), constant_values=value) for row in rows])
    return padded, (np.arange(width) < np.array([len(row) for row in rows])[:, None]).astype(np.int64)


def _padded_losses(logits: torch.Tensor, targets: torch.Tensor) -> list[torch.Tensor]:
    """Return `token_losses` summed by sequence, and then the loss of each token.

    `logits` is [sequences * width, vocabulary], and `targets` is [sequences, width].
    """
    by_token, right = token_losses(logits, targets.flatten())
    return [*(each.view_as(targets).sum(1) for each in (by_token, right)), by_token]


def _tempered(logits: torch.Tensor, requested: RequestedOutputs) -> torch.Tensor:
    return logits if requested.temperature == 1 else logits.float() / requested.temperature


class PlainPath(ForwardPath):
    """Padded sequences through the unchanged model, as a plain transformers script would run them."""

    def activate(self) -> None:
        remove_patches(self.model)

    def run(
        self, sequences: Sequence[Example], step: int | None, requested: RequestedOutputs
    ) -> ForwardOutput:
        return self._run_padded(sequences, step, requested)

    def for_model(self, model: PeftModel | PreTrainedModel, dropout: DropoutContext) -> ForwardPath:
        return PlainPath(model, dropout, self.dtype)


class FastPath(ForwardPath):
    """The model with some of the fast path's parts. By default it has all that its kind of model can."""

    def __init__(
        self,
        model: PeftModel | PreTrainedModel,
        dropout: DropoutContext,
        dtype: torch.dtype,
        backend: Backend,
        parts: Parts | None = None,
    ) -> None:
        super().__init__(model, dropout, dtype)
        self.parts = possible_parts(self._base, dropout.drops) if parts is None else parts
        self.backend, self.mlp_options, self.workspace = backend, MlpOptions(), Workspace()
        self.attention = hook.Dispatcher(backend.attention_kernels(dtype))
        self.has_fused_layers = self.has_fused_mlps = self._has_fused_rotary = False
        self._unfused: list[str] = []
        self._head = OutputHead.of(self._base, backend) if Part.CHUNKED_LOSS in self.parts else None
        layers = model.modules() if Part.FUSED_LAYERS in self.parts else ()
        fused = {p for layer in layers if is_adapted(layer) for p in layer.parameters()}
        # Autocast costs time in each call, and is needed only where fp32 weights meet the rest.
        self._needs_autocast = any(p.dtype == torch.float32 and p not in fused for p in model.parameters())

    def for_model(self, model: PeftModel | PreTrainedModel, dropout: DropoutContext) -> ForwardPath:
        return FastPath(model, dropout, self.dtype, self.backend, self.parts)

    def activate(self) -> None:
        patches = Patches(self.model)
        if Part.PACKING in self.parts:
            hook.install(patches)
            separate_recurrent_layers(patches)
            scale_queries_by_position(patches)
        if Part.FUSED_LAYERS in self.parts:
            self._fuse_layers(patches)
        self._unfused = list(patches.fallbacks)

    def _fuse_layers(self, patches: Patches) -> None:
        kernels = self.backend.kernels
        self.workspace = workspace = Workspace(kernels)
        # In cross-attention, the query has another input than the key and the value.
        join = self._kind != "encoder_decoder" and joins_projections(self.dropout.drops, self.dropout.hashed)
        last = next(reversed(layers_of(self._base)), None)
        mlps = fuse_mlps(patches, self._backbone, workspace, self.mlp_options, last) if join else {}
        projections = fuse_lora_layers(patches, workspace, join, (m for mlp in mlps for m in mlp.children()))
        projections += [projection for mlp in mlps.values() for projection in (mlp.first, mlp.second)]
        workspace.matrices.group(projection.adapters for projection in projections if projection.adapters)
        has_fused_norms = fuse_norms(patches, self._backbone, kernels)
        self._has_fused_rotary = Part.PACKING in self.parts and fuse_rotary(patches, self._backbone, kernels)
        self.has_fused_mlps = bool(mlps)
        self.has_fused_layers = bool(projections) or has_fused_norms or self._has_fused_rotary

    def attention_that_ran(self) -> str | None:
        return ", ".join(self.attention.ran) or None

    def fallbacks(self) -> list[str]:
        """Return a sentence for each operation that has not run on its best kernel, with the cause."""
        best, ran = {kernel.name for kernel in self.backend.attention}, self.attention_that_ran()
        found = [*self.backend.fallbacks]
        found += [
            f"The {name} attention kernel does not suit this model ({why}), so attention runs on {ran}."
            for name, why in self.attention.unsupported.items()
            if name in best
        ]
        found += self._unfused
        if self._has_fused_rotary and "rotary" not in self.backend.kernels.ran:
            found.append("Rotary embedding is not fused, because it is partial or has options of its own.")
        if self._head and self._head.frozen is None:
            found.append("Cross-entropy is not fused, because the output head is trained or adapted.")
        return found

    def unchanged_weights(self) -> AbstractContextManager[None]:
        return self.workspace.matrices.unchanged()

    def run(
        self, sequences: Sequence[Example], step: int | None, requested: RequestedOutputs
    ) -> ForwardOutput:
        with self.unchanged_weights():
            run = self._run_packed if Part.PACKING in self.parts else self._run_padded
            return run(sequences, step, requested)

    def _run_packed(
        self, sequences: Sequence[Example], step: int | None, requested: RequestedOutputs
    ) -> ForwardOutput:
        device, share = self._base.device, Part.PREFIX_SHARING in self.parts
        if share and not (requested.hidden or requested.routers):
            sequences = [without_tail(sequence) for sequence in sequences]
        packed = pack(sequences, share, device, sees_pictures_whole(self._base))
        trained, places = packed.trained, [(s.number, s.start, s.end - s.start) for s in packed.segments]
        self.mlp_options.read_rows = trained.distinct_rows if share and not requested.hidden else None
        self.dropout.start(step, len(packed.ids), places)
        inputs = {
            "input_ids": packed.ids[None],
            "position_ids": position_ids(self._backbone, packed)[None],
            # With no mask, transformers looks for packed examples, and waits for the device to do so.
            "attention_mask": torch.ones_like(packed.ids)[None],
            # transformers hands these down to the functions that the fast path has hooked.
            "packed_attention": partial(self.attention, packed),
            "packed_batch": packed,
            "packed_kernels": self.backend.kernels,
        }
        with self.autocast() if self._needs_autocast else nullcontext():
            with showing_packed(self._base, sequences, packed.rows):
                logits, hidden, routers = self._call_model(inputs, requested)
            map_logits = partial(self._map_logits, logits, hidden) if requested.logits else None
            if not requested.losses:
                return ForwardOutput(None, hidden, routers, packed.rows, device, None, map_logits)
            if self._head:
                by_token, right = self._head.at_temperature(requested.temperature).losses(hidden, trained)
            else:
                by_token, right = token_losses(_tempered(logits[trained.rows], requested), trained.targets)
        losses, correct = (trained.summed(each, len(sequences)) for each in (by_token, right))
        return ForwardOutput(losses, hidden, routers, packed.rows, device, correct, map_logits, by_token)
