"""Resolving the spec's module names and patterns against a model.

PEFT complains only if no name at all matches, so one misspelt name would go unnoticed.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NoReturn

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from loraworks.errors import SpecError, did_you_mean
from loraworks.hub.families import family_of
from loraworks.models.multimodal import ModelParts, is_within
from loraworks.models.vision import projector_names, trained_towers
from loraworks.spec import Spec

_EXPERTS = "experts"
_ROUTERS = ("gate", "router")  # what a mixture calls the layer that chooses its experts
_MAX_STARS = 3


@dataclass(frozen=True)
class Targets:
    """Where the adapter goes, as the arguments of `LoraConfig`."""

    target_modules: list[str] | str
    target_parameters: list[str] | None = None
    exclude_modules: list[str] | str | None = None


def ends_with(name: str, target: str) -> bool:
    return name == target or name.endswith(f".{target}")


def linear_layers(model: PreTrainedModel) -> list[str]:
    """Return the names of all linear layers but the output head, those of any towers included."""
    head = model.get_output_embeddings()
    return [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]


def fused_experts(model: torch.nn.Module) -> list[str]:
    """Return the names of the weights that hold all of a layer's experts, and have no adapter yet."""
    return [
        name
        for name, parameter in model.named_parameters()
        if parameter.ndim == 3 and f".{_EXPERTS}." in name and "base_layer" not in name
    ]


def resolve_targets(spec: Spec, model: PreTrainedModel) -> Targets:
    """Return where `target_modules` and `train_vision` put the adapter."""
    parts = ModelParts.of(model)
    linear = [name for name in linear_layers(model) if not parts.in_tower(name)]
    fused = [name for name in fused_experts(model) if not parts.in_tower(name)]
    separate = [name for name in linear if f".{_EXPERTS}." in name]
    skipped = [n for n in linear if any(ends_with(n, end) for end in family_of(model.config).skipped_layers)]
    # PEFT's adapters on fused experts support neither of these settings.
    conflict = next(filter(spec.differs, ("dropout", "use_dora")), None)

    if spec.target_modules != "all-linear":
        modules, parameters = _named_targets(spec, model, parts, fused, separate)
    elif fused or separate or skipped or parts.towers:
        mixtures = {name.partition(f".{_EXPERTS}.")[0] for name in fused + separate}
        routers = {f"{mixture}.{router}" for mixture in mixtures for router in _ROUTERS}
        modules, parameters = _last_parts(set(linear) - routers - set(skipped)), [] if conflict else fused
    else:
        poolers = [name for name in linear if name.startswith("pooler.")]  # nothing reads an encoder's pooler
        return Targets("all-linear", exclude_modules=poolers or None)
    if parameters and conflict:
        raise SpecError(
            f"{conflict} cannot go with fused experts in target_modules. Leave one out.", conflict
        )
    towers = trained_towers(model, spec.train_vision)
    in_towers = [name for name in linear_layers(model) if any(is_within(name, tower) for tower in towers)]
    matrices = _bare_matrices(model) if towers else []
    if matrices and conflict:
        raise SpecError(
            f"{conflict} cannot go with train_vision on this model, whose projector is not a linear layer. "
            "Leave one out.",
            conflict,
        )
    return Targets(
        modules + in_towers,
        _shortest_names(parameters, fused) + matrices or None,
        parts.tower_expression(towers),
    )


def _bare_matrices(model: PreTrainedModel) -> list[str]:
    """Return the projectors' weights that belong to no linear layer, as Gemma 3's does not."""
    return [
        f"{projector}.{name}"
        for projector in projector_names(model)
        for name, parameter in model.get_submodule(projector).named_parameters(recurse=False)
        if parameter.ndim == 2
    ]


def _named_targets(
    spec: Spec, model: PreTrainedModel, parts: ModelParts, fused: list[str], separate: list[str]
) -> tuple[list[str], list[str]]:
    """Return the modules and the fused experts that a list in `target_modules` names."""
    adaptable = [name for name in _adaptable_layers(model) if not parts.in_tower(name)]
    in_towers = _targets_in_towers(spec, model)
    modules: list[str] = []
    parameters: list[str] = []
    for target in (parts.published_name(each) for each in spec.target_modules if each not in in_towers):
        if target == _EXPERTS and (fused or separate):
            modules, parameters = modules + separate, parameters + fused
        elif any(ends_with(name, target) for name in adaptable):
            modules.append(target)
        elif found := [name for name in fused if ends_with(name, target)]:
            parameters += found
        else:
            known = adaptable + fused + [_EXPERTS] * bool(fused or separate)
            refuse_name("target_modules", target, f"linear layer of {spec.base_model}", known)
    if not (modules or parameters):
        refuse_name("target_modules", in_towers[0], f"layer of {spec.base_model} that reads text", adaptable)
    return modules, parameters


def _adaptable_layers(model: PreTrainedModel) -> list[str]:
    kinds = torch.nn.Linear, Conv1D, torch.nn.Embedding
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def _targets_in_towers(spec: Spec, model: PreTrainedModel) -> list[str]:
    """Return the names in `target_modules` that match only layers of the towers, which text never reaches."""
    parts, layers = ModelParts.of(model), _adaptable_layers(model) + fused_experts(model)

    def only_in_towers(target: str) -> bool:
        matches = [name for name in layers if ends_with(name, parts.published_name(target))]
        return bool(matches) and all(map(parts.in_tower, matches))

    return [] if spec.target_modules == "all-linear" else list(filter(only_in_towers, spec.target_modules))


def _shortest_names(chosen: list[str], fused: list[str]) -> list[str]:
    """Name fused experts as `experts.down_proj` if they were chosen in every layer, and otherwise in full."""
    ends = sorted({name[name.index(f"{_EXPERTS}.") :] for name in chosen})
    in_every_layer = all(name in chosen for name in fused if any(ends_with(name, end) for end in ends))
    return ends if in_every_layer else chosen


def notes_on_ignored_names(spec: Spec, model: PreTrainedModel) -> list[str]:
    """Name the settings that have no effect, because they match only towers or only part of a word."""
    if spec.initial_adapter:
        return []
    parts, notes = ModelParts.of(model), []
    ignored = [f"{name} in target_modules" for name in _targets_in_towers(spec, model)]
    for end in (end for end in spec.modules_to_save if not modules_ending_with(end, model, parts)):
        if any(ends_with(name, end) for name, _ in model.named_modules()):
            ignored.append(f"{end} in modules_to_save")
        else:
            notes.append(
                f"{end} in modules_to_save has no effect: it is only part of a module's name. Give the name "
                "in full, from any dot to its end."
            )
    biases = [name for name, _ in model.named_parameters() if name.endswith(".bias")]
    if spec.train_biases == "all" and biases and all(map(parts.in_tower, biases)):
        ignored.append("train_biases")
    return notes + [
        f"{setting} has no effect: it matches only vision or audio modules, which text never reaches."
        + " train_vision trains those that read pictures." * bool(family_of(model.config).vision)
        for setting in ignored
    ]


def resolve_modules_to_save(spec: Spec, model: PreTrainedModel) -> list[str]:
    """Return `modules_to_save` for PEFT, or raise if one of its names cannot be trained."""
    parts = ModelParts.of(model)
    names = [name for name, module in model.named_modules() if name and list(module.parameters())]
    resolved = []
    for wanted in spec.modules_to_save:
        found = modules_ending_with(wanted, model, parts)
        matched_by_peft = [name for name in names if ends_with(name, wanted)]
        # Stored runs may have a name such as `layernorm`, which PEFT ignores, so that only gets a note.
        if not (found or any(name.endswith(wanted) for name in names)):
            refuse_name("modules_to_save", wanted, f"module of {spec.base_model}", names)
        quantized = (name for name in linear_layers(model) if any(is_within(name, each) for each in found))
        if spec.quantization != "none" and (layer := next(quantized, None)):
            raise SpecError(
                f"modules_to_save includes {layer}, which quantization={spec.quantization} quantises, so it "
                "cannot be trained in full. Leave one out.",
                "modules_to_save",
            )
        # PEFT matches the ends of names, so one that a tower shares must be spelt out.
        resolved += [wanted] if found == matched_by_peft else found
    return resolved


def check_trained_rows(spec: Spec, embeddings: list[str]) -> None:
    """Refuse an adapter on an embedding of which single rows are trained. PEFT cannot do both."""
    named = [] if spec.target_modules == "all-linear" else spec.target_modules
    if target := next((t for t in named for name in embeddings if ends_with(name, t)), None):
        rows = "the rows of new_tokens" if spec.new_tokens else "the row of the end-of-turn token"
        raise SpecError(
            f"target_modules has {target}, but loraworks trains {rows} there directly, and one layer cannot "
            f"have both. Remove {target} from target_modules. To train all of its rows, add it to "
            "modules_to_save instead.",
            "target_modules",
        )


def modules_ending_with(end: str, model: PreTrainedModel, parts: ModelParts) -> list[str]:
    """Return the modules outside the towers that have weights, and of which either name ends so."""
    return [
        name
        for name, module in model.named_modules()
        if (ends_with(name, end) or ends_with(parts.text_only_name(name), end))
        and not parts.in_tower(name)
        and list(module.parameters())
    ]


PatternSetting = Literal["rank_pattern", "alpha_pattern"]


def pattern_expressions(spec: Spec, setting: PatternSetting, parts: ModelParts) -> dict[str, float]:
    """Return a pattern setting for PEFT, which matches its keys as regular expressions at a name's end."""
    patterns: dict[str, float] = getattr(spec, setting)
    for pattern in patterns:
        if pattern.count("*") > _MAX_STARS:
            raise SpecError(f'{setting}: "{pattern[:60]}" should have at most {_MAX_STARS} stars.', setting)
    return {
        parts.published_expression(re.escape(pattern).replace(r"\*", ".*")): value
        for pattern, value in patterns.items()
    }


def check_patterns(spec: Spec, adapted: list[str], parts: ModelParts) -> None:
    """Refuse a rank or alpha pattern that matches none of the `adapted` modules."""
    setting: PatternSetting
    for setting in ("rank_pattern", "alpha_pattern"):
        expressions = pattern_expressions(spec, setting, parts)
        for pattern, expression in zip(getattr(spec, setting), expressions, strict=False):
            if not any(re.fullmatch(rf"(.*\.)?{expression}", name) for name in adapted):
                refuse_name(setting, pattern, "module that the adapter goes on", adapted)


def _last_parts(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def refuse_name(setting: str, wanted: str, what: str, names: Iterable[str]) -> NoReturn:
    known = [name for name in _last_parts(names) if not name.isdecimal()]
    raise SpecError(
        f'{setting}: "{wanted}" matches no {what}.{did_you_mean(wanted, known)} It has {", ".join(known)}.',
        setting,
    )
