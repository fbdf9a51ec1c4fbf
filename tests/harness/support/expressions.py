"""As much of GitHub's `${{ }}` language as our workflows use."""

import json
import re

EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}", re.DOTALL)
_TOKEN = re.compile(r"'((?:[^']|'')*)'|([A-Za-z_][\w.-]*)(\()?|(&&|\|\||!(?!=))")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not "}


def evaluate(source, context, functions=None):
    def lookup(path):
        value = context
        for key in path.split("."):
            value = value.get(key, "") if isinstance(value, dict) else ""
        return value

    def python(token):
        string, name, call, operator = token.groups()
        if name:
            return f"{name}(" if call else f"lookup({name!r})"
        return _OPERATORS[operator] if operator else repr(string.replace("''", "'"))

    names = {"lookup": lookup, "fromJSON": json.loads, "format": str.format, **(functions or {})}
    # The source is one of our own files. What an event holds is only ever looked up.
    return eval(f"({_TOKEN.sub(python, source)})", {"__builtins__": {}}, names)


def render(value, context):
    def text(found):
        return json.dumps(found) if isinstance(found, bool) else str(found)

    return EXPRESSION.sub(lambda match: text(evaluate(match[1], context)), text(value))


def holds(condition, context, *, green):
    source = EXPRESSION.sub(r"\1", condition or "success()")
    status = {"always": lambda: True, "success": lambda: green, "cancelled": lambda: False}
    asks = any(f"{name}()" in source for name in status)
    return (asks or green) and bool(evaluate(source, context, status))
