"""Compares JSON documents by their fields and types, whatever their values."""


def shape(value, path=""):
    """Return each field's path, and with it the type of any value but null."""
    if isinstance(value, dict):
        return {path}.union(*(shape(it, f"{path}.{key}") for key, it in value.items()))
    if isinstance(value, list):
        return {path}.union(*(shape(it, f"{path}[]") for it in value))
    return {path} if value is None else {path, f"{path}: {type(value).__name__}"}
