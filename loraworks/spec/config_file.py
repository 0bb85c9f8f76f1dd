"""Reading a spec's settings from a YAML file and from `--set` overrides."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from loraworks.errors import SpecError, first_line
from loraworks.spec.paths import exists, map_paths


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a YAML file. A relative path in it is first looked up beside the file."""
    try:
        settings = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise SpecError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if not isinstance(settings, dict):
        raise SpecError(f"{path} should hold settings as `name: value` lines, such as `base_model: gpt2`.")

    def beside_file(value: str, param: str) -> str:
        candidate = path.parent / value
        return str(candidate.absolute()) if exists(candidate) else value

    return map_paths(settings, beside_file)


def with_overrides(settings: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    """Apply `key=value` overrides. The value is YAML, and a dotted key sets a field of a group."""
    settings = dict(settings)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise SpecError(f'--set takes key=value, such as rank=8, but got "{override}".')
        *groups, last = key.strip().split(".")
        target = settings
        for group in groups:
            inner = target.get(group) or {}
            if not isinstance(inner, dict):
                raise SpecError(f"--set {key}: {group} is not a group of settings.", key)
            target[group] = dict(inner)
            target = target[group]
        if groups == ["columns"] and text.startswith("{"):  # a template, which YAML would read as a mapping
            text = '"{}"'.format(text.replace('"', '\\"').replace("\n", "\\n"))
        target[last] = _override_value(last, text)
    return settings


def _override_value(key: str, text: str) -> Any:
    # These settings are free text. YAML would read `User:` as a mapping and `### Human` as a comment.
    free_text = key in ("name", "chat_template", "trigger_word") or key.endswith(("_prompt", "_marker"))
    free_text |= text.startswith("{{")  # a grader's template
    if free_text and text[:1] not in "'\"" and text != "null":
        return text
    return parse_yaml(text, f"--set {key}")


def parse_yaml(text: str | bytes, place: str, max_aliases: int | None = None) -> Any:
    """Parse YAML, refusing a key that is set twice. `place` is what errors call the text."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise SpecError(f"{place} line {key.start_mark.line + 1}: {key.value} is set twice.")
                seen.add(key.value)
            return super().construct_mapping(node, deep)

    Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
    try:
        if max_aliases and sum(isinstance(each, yaml.AliasToken) for each in yaml.scan(text)) > max_aliases:
            raise SpecError(f"{place} has more than the limit of {max_aliases} YAML aliases. Write them out.")
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = ' Put quotes around a template, as in "{{item.answer}}".' * (
            "unhashable" in str(error.problem)
        )
        raise SpecError(f"{place}{line} is not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SpecError(f"{place} is not valid YAML: {first_line(error)}.") from None
