"""Short ways to write the schemas of the OpenAPI document."""

from typing import Any

Schema = dict[str, Any]
#: This has the method, the path, a summary, the reply's content, and perhaps the request's.
Operation = tuple[str, str, str, Schema, Schema | None]

TEXT, WHOLE, NUMBER, FLAG = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
BYTES = {"type": "string", "format": "binary"}


def object_of(**members: Schema) -> Schema:
    """A name that ends in an underscore is optional."""
    properties = {name.rstrip("_"): schema for name, schema in members.items()}
    required = [name for name in members if not name.endswith("_")]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def named(kind: type) -> Schema:
    return {"$ref": f"#/components/schemas/{kind.__name__}"}


def as_json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}
