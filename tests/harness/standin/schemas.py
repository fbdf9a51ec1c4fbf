"""A value that fits a JSON schema, for a tool's arguments and for structured output."""

SCALARS = {"boolean": True, "null": None}
PROSE = " bridge meadow stream forest"
"""Its words are as long as a token gets, so a long string takes the fewest tokens."""


def example(schema, city, root=None):
    """Each string starts with `city`."""
    root = root or schema
    if "$ref" in schema:
        section, name = schema["$ref"].split("/")[-2:]
        return example(root[section][name], city, root)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return example(options[0], city, root)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return city if city in schema["enum"] else schema["enum"][0]
    kind = schema.get("type", "object" if "properties" in schema else "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        return {name: example(field, city, root) for name, field in schema.get("properties", {}).items()}
    if kind == "array":
        return [example(schema.get("items", {}), city, root)] * schema.get("minItems", 1)
    if kind in ("integer", "number"):
        return schema.get("minimum", min(1, schema.get("maximum", 1)))
    if kind == "string":
        missing = schema.get("minLength", 0) - len(city)
        return (city + PROSE * -(-missing // len(PROSE)))[: schema.get("maxLength")]
    return SCALARS[kind]
