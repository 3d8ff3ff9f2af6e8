"""Tools and calls of them, as the objects that chat templates take."""

from typing import Any

from dstrainer.data.text.rows.values import parsed_object, parsed_objects, without_nulls


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = []
    for tool in parsed_objects(value, '"tools"'):
        if "function" in tool:
            tools.append(tool | {"function": _read_function(parsed_object(tool["function"], 'a tool\'s "function"'))})
        else:
            tools.append(_read_function(tool))
    return tools


def _read_function(function: dict[str, Any]) -> dict[str, Any]:
    function = without_nulls(function)
    if "parameters" not in function:
        return function
    parameters = parsed_object(function["parameters"], 'a tool\'s "parameters"')
    if isinstance(parameters.get("properties"), dict):
        # A schema is never null. These are other tools' parameters, which a table has filled in.
        parameters = parameters | {"properties": without_nulls(parameters["properties"])}
    return function | {"parameters": parameters}


def read_tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    """`name` says in errors which message has the calls."""
    calls = []
    for call in parsed_objects(value, f'"tool_calls" of {name}'):
        if "function" in call:
            function = parsed_object(call["function"], f'"function" in {name}')
            calls.append(call | {"function": _with_arguments(function, name)})
        elif "name" in call:
            calls.append(_with_arguments(call, name))
        else:
            calls.append(call)
    return calls


def _with_arguments(function: dict[str, Any], name: str) -> dict[str, Any]:
    return function | {"arguments": parsed_object(function.get("arguments"), f'"arguments" in {name}')}


def as_function(fields: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call in the form that transformers documents, given that or the bare function."""
    if "function" in fields:
        return fields
    return {"type": "function", "function": fields}
