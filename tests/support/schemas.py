"""JSON schemas of awkward shapes."""


def chained_schema(length):
    """Flat as JSON, though each definition refers to the next."""
    links = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": {**links, f"d{length}": {"type": "integer"}}}
