"""Find the changes between two JSON schemas that would break a program written for the older one."""

import json
from collections import defaultdict

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def fields(schema, document):
    """Flatten a schema to `{field's path: {keyword: its values}}`. `document` is what `$ref` points into."""
    found = defaultdict(lambda: defaultdict(set))

    def visit(node, path, references):
        if (reference := node.get("$ref")) and reference not in references:
            target = document
            for key in reference.split("/")[1:]:
                target = target[key]
            visit(target, path, {*references, reference})
        field = found[path]
        field["enum"] |= {json.dumps(value) for value in node.get("enum", [])}
        if "required" in node or "properties" in node:  # one entry for each object that may stand here
            field["required"].add(frozenset(node.get("required", [])))
        if "const" in node:
            field["enum"].add(json.dumps(node["const"]))
        if "default" in node:
            field["default"].add(json.dumps(node["default"], sort_keys=True))
        for keyword in ("type", *_LOWER_BOUNDS, *_UPPER_BOUNDS):
            if keyword in node:
                field[keyword].add(node[keyword])
        for option in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            visit(option, path, references)
        for name, child in node.get("properties", {}).items():
            visit(child, f"{path}.{name}", references)
        for keyword in ("items", "additionalProperties"):
            if isinstance(node.get(keyword), dict):
                visit(node[keyword], f"{path}[]", references)

    visit(schema, "", set())
    return found


def breaks_in_output(old, new):
    """Every field must still be there, with the types and the named values that it had."""
    for path, before in old.items():
        if path not in new:
            yield f"{path} is gone"
            continue
        for keyword in ("type", "enum"):
            if lost := before[keyword] - new[path][keyword]:
                yield f"{path} has lost the {keyword} {sorted(lost)}"


def breaks_in_input(old, new):
    """An input must also keep its defaults, require nothing more, and have no tighter bounds."""
    yield from breaks_in_output(old, new)
    for path in old.keys() & new.keys():
        before, after = old[path], new[path]
        if before["default"] - after["default"]:
            yield f"{path} no longer defaults to {sorted(before['default'])}"
        for enough in before["required"] or [frozenset()]:
            if added := min((each - enough for each in after["required"]), key=len, default=None):
                yield f"{path} now requires {sorted(added)}"
        for keywords, loosest in ((_LOWER_BOUNDS, min), (_UPPER_BOUNDS, max)):
            for keyword in keywords:
                if after[keyword] and (
                    not before[keyword] or loosest(before[keyword] | after[keyword]) not in after[keyword]
                ):
                    yield f"{path} has a tighter {keyword}"
