"""The `json_schema` grader. It fetches nothing, whatever the schema refers to."""

from collections.abc import Callable
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from loraworks.data.readers.rows import RowError
from loraworks.errors import SpecError, first_line
from loraworks.grading.checks import quoted
from loraworks.grading.samples import Grade, read_json
from loraworks.spec.graders import JsonSchemaGrader


def schema_scorer(grader: JsonSchemaGrader) -> Callable[[str], Grade]:
    """Raises `SpecError` for a schema that is invalid, or that refers to what it does not contain."""
    schema = grader.schema_
    if "schema" in schema and schema.keys() <= {"name", "description", "schema", "strict"}:
        raise SpecError("its schema is wrapped in another, so it would allow any JSON. Give the inner one.")
    kind = validator_for(schema, default=Draft202012Validator)
    try:
        kind.check_schema(schema)
    except SchemaError as error:
        raise SpecError(f"its schema is invalid at {error.json_path}: {first_line(error)}.") from None
    # Given a registry, jsonschema looks for references only there. Its default would fetch URLs.
    registry: Registry[Any] = Registry()
    root = Resource.from_contents(schema, default_specification=DRAFT202012)
    _check_references(root, registry.resolver_with_root(root))
    validator = kind(schema, registry=registry)

    def score(text: str) -> Grade:
        try:
            fault = next(validator.iter_errors(read_json(text)), None)
        except RowError as error:
            return Grade(0.0, reason=f"The answer {error}")
        if fault:
            return Grade(0.0, reason=f"At {fault.json_path[:200]}: {first_line(fault)}.")
        return Grade(1.0, reason="The answer follows the schema.")

    return score


def _check_references(resource: Resource[Any], resolver: Any) -> None:
    for keyword in ("$ref", "$dynamicRef") if isinstance(resource.contents, dict) else ():
        if isinstance(target := resource.contents.get(keyword), str):
            try:
                resolver.lookup(target)
            except Unresolvable:
                raise SpecError(
                    f"its schema has the {keyword} {quoted(target)}, which is not inside it. Nothing is "
                    "fetched, so put that schema under $defs."
                ) from None
    for inner in resource.subresources():
        _check_references(inner, resolver.in_subresource(inner))
