"""Lists a release's public surface as lines of text, and compares them with the frozen lines."""

import inspect
import json
import re
from pathlib import Path

RELEASE = Path(__file__).with_name("0.1.0")
_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "minItems", "maxItems", "maxLength")
_RESTRICTION = re.compile(rf" (required|({'|'.join(_LIMITS)})=\S+)")


def frozen(name):
    return (RELEASE / name).read_text().splitlines()


def broken(name, lines):
    """Returns the lines of a frozen file that no longer hold. Lifting limits breaks no caller."""
    current = set(lines)
    return [line for line in frozen(name) if not current & {line, _RESTRICTION.sub("", line)}]


def leaves(value, path=""):
    """Yields each dotted key of some JSON, with its value. Objects in a list share their keys."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        for item in value:
            yield from leaves(item, f"{path}[]")
    else:
        yield path, value


def status_lines(status):
    return [f"{key}: {type(value).__name__}" for key, value in leaves(status)]


def metric_lines(families):
    """Each line has a sample's name, its type, and its labels, with the values that are fixed."""
    varying = ("model_name", "engine_id", "prefill", "transport", "le")
    for family in families:
        for sample in family.samples:
            labels = (k if k in varying else f"{k}={v}" for k, v in sorted(sample.labels.items()))
            yield " ".join([sample.name, family.type, *labels])


def command_lines(group):
    for name, command in group.commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for parameter in command.params:
            is_argument = parameter in arguments
            spellings = [f"#{arguments.index(parameter) + 1}"] if is_argument else parameter.opts
            traits = {
                "flag": getattr(parameter, "is_flag", False),
                "repeatable": parameter.multiple or parameter.nargs < 0,
                "required": parameter.required,
                f"default={parameter.default}": parameter.default is not None,
            }
            for spelling in spellings:
                yield " ".join([name, spelling, *(text for text, has in traits.items() if has)])


def route_lines(openapi):
    """Each line has a route and one type that a field may have. Schemas' names are internal."""

    def fields(schema, path, enclosing=()):
        if "$ref" in schema:
            name = schema["$ref"].rpartition("/")[2]
            if name not in enclosing:  # A namespace of tools holds tools.
                yield from fields(openapi["components"]["schemas"][name], path, (*enclosing, name))
        elif "anyOf" in schema:
            for option in schema["anyOf"]:
                yield from fields(option, path, enclosing)
        elif "enum" in schema:
            yield from (f"{path} {json.dumps(value)}" for value in schema["enum"])
        else:
            limits = [f"{key}={schema[key]:g}" for key in _LIMITS if key in schema]
            yield " ".join([path, schema.get("type", "any"), *limits])
            for key, inner in schema.get("properties", {}).items():
                yield from fields(inner, f"{path}.{key}", enclosing)
            if "items" in schema:
                yield from fields(schema["items"], f"{path}[]", enclosing)

    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            yield (route := f"{method.upper()} {path}")
            parts = {
                "request": operation.get("requestBody"),
                "reply": operation["responses"]["200"],
            }
            for part, described in parts.items():
                if described and path != "/dashboard/data":  # Its reply is internal to the page.
                    for media in described["content"].values():
                        if "schema" in media:
                            yield from fields(media["schema"], f"{route} {part}")


def parameters(callable_):
    """Returns each parameter's name, with its default if it has one."""
    found = inspect.signature(callable_).parameters.values()
    return [str(parameter.replace(annotation=parameter.empty)) for parameter in found]
