"""The JSON Schema of a pipelines file, for editors. It includes the short forms that the models accept."""

from typing import Any

from shardmill.flows.pipelines import PipelineSettings

_STRING_SCHEMA = {"type": "string"}
_MODELS_WITH_STRING_FORM = ("ColumnRule", "Tokenize", "Transform", "Unique")
_LIST_ONLY_FIELDS = ("shape", "values")


def build_pipelines_schema() -> dict[str, Any]:
    """Return the JSON Schema that `shardmill serve --schema` prints."""
    pipeline_schema = _add_short_forms(PipelineSettings.model_json_schema(), "")
    definitions = pipeline_schema.pop("$defs")
    for name in _MODELS_WITH_STRING_FORM:
        definitions[name] = {"anyOf": [definitions[name], _STRING_SCHEMA]}
    pipelines_schema = {"type": "object", "minProperties": 1, "additionalProperties": pipeline_schema}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "shardmill pipelines",
        "type": "object",
        "required": ["pipelines"],
        "additionalProperties": False,
        "properties": {"pipelines": pipelines_schema},
        "$defs": definitions,
    }


def _add_short_forms(schema: Any, name: str) -> Any:
    """Return `schema` without titles, and with a single item accepted in place of each list."""
    if isinstance(schema, list):
        return [_add_short_forms(item, name) for item in schema]
    if not isinstance(schema, dict) or name in _LIST_ONLY_FIELDS:
        return schema
    keywords = {key: _add_short_forms(value, key) for key, value in schema.items() if key != "title"}
    annotations = {}
    if "type" in schema:
        annotations = {key: keywords.pop(key) for key in ("description", "default") if key in keywords}
    if keywords.get("type") == "array":
        return annotations | {"anyOf": [keywords, keywords["items"]]}
    if name == "store":
        return annotations | {"anyOf": [keywords, _STRING_SCHEMA, {"type": "array", "items": _STRING_SCHEMA}]}
    return annotations | keywords
