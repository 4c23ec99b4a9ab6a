"""Convert between settings models and flow parameters."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, GetJsonSchemaHandler
from pydantic.fields import FieldInfo

from shardmill.flows.credentials import NESTED_OPTION_MESSAGE
from shardmill.storage.urls import PRIVATE_URL_PATTERN
from shardmill.tasks.config.model import StrictModel

_PUBLIC_URL_SCHEMA = {
    "not": {
        "description": "Prefect stores parameters. "
        "Store a URL with a query or password in a Secret block, and pass secret://BLOCK",
        "type": "string",
        "pattern": PRIVATE_URL_PATTERN,
    }
}


def build_signature(models: Iterable[type[StrictModel]]) -> inspect.Signature:
    """Build a flow's signature.

    Args:
        models: The models whose fields become parameters.

    Returns:
        A signature in which required fields are positional, and the others keyword-only.
    """
    fields = [item for model in models for item in model.model_fields.items()]
    return inspect.Signature([_build_parameter(name, field) for name, field in fields])


def split_parameters[M: StrictModel](
    parameters: Mapping[str, Any], model: type[M], origin: str
) -> tuple[M, dict[str, Any]]:
    """Parse the parameters that are fields of one model.

    Args:
        parameters: The parameters of a flow or task.
        model: The model to parse.
        origin: The name of the flow or task, for error messages.

    Returns:
        The model's instance, and the remaining parameters.

    Raises:
        UsageError: A value is invalid.
    """
    fields = {name: value for name, value in parameters.items() if name in model.model_fields}
    remaining = {name: value for name, value in parameters.items() if name not in fields}
    return model.parse(fields, origin), remaining


def _build_parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    metadata = (*field.metadata, _ParameterSchema(name), Field(description=field.description))
    annotation = Annotated[(field.annotation, *metadata)]  # type: ignore[name-defined]
    if field.is_required():
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation)
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=field.default
    )


@dataclass(frozen=True)
class _ParameterSchema:
    """Adapts a parameter's JSON schema, which the server enforces on deployments.

    The schema then accepts the short forms that the model accepts, and rejects values that may be secrets.
    """

    name: str

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        short_form = {"type": "string"}
        if self.name in ("sources", "dataset", "exclude", "values"):
            schema.get("items", schema).update(_PUBLIC_URL_SCHEMA)
        elif self.name == "classes_from":
            schema["anyOf"][0].update(_PUBLIC_URL_SCHEMA)
        elif self.name == "cluster_options":
            scalar_schema = {"not": {"description": NESTED_OPTION_MESSAGE, "type": ["array", "object"]}}
            schema["additionalProperties"] = {"allOf": [scalar_schema, _PUBLIC_URL_SCHEMA]}
        elif self.name in ("transform", "unique"):
            schema["anyOf"].append(short_form)
        elif self.name == "tokenize":
            item_schemas = [schema.pop("items"), short_form]
            list_schema = {"type": schema.pop("type"), "items": {"anyOf": item_schemas}}
            schema["anyOf"] = [*item_schemas, list_schema, {"type": "null"}]
        elif self.name == "columns":
            # Any object, since the server drops every key named "required" and would reject that rule.
            rule_schema = schema["additionalProperties"]
            schema["additionalProperties"] = {"anyOf": [rule_schema, short_form, {"type": "object"}]}
        if self.name in ("sources", "exclude", "keep"):
            return {"anyOf": [schema, schema["items"]]}
        return schema
