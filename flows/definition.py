"""Define flows whose parameters come from settings models, and never hold a secret.

Prefect stores a run's parameters before the flow's function starts, so both entry points guard against signed
URLs. A direct call stores the redacted URL, and runs with the original. For a deployment, the parameter
schema makes the server reject the URL.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast, override

from prefect import Flow
from prefect.types.entrypoint import EntrypointType
from prefect.utilities.collections import visit_collection

from shardmill.errors import UsageError, format_suggestion
from shardmill.flows.api import ensure_api
from shardmill.flows.logs import silence_console
from shardmill.flows.parameters import build_signature
from shardmill.storage.urls import redact_text, redact_url
from shardmill.tasks.config.model import StrictModel

_MAX_STORED_ITEMS = 200
"""Prefect rejects parameters over 512 KiB, which a shell's `*` can reach. The run gets all items."""

_MODULE_ENTRYPOINT: dict[str, Any] = {"entrypoint_type": EntrypointType.MODULE_PATH}
"""By default, Prefect loads a flow by a relative file path, and adds that directory to `sys.path`."""

_ENGINE_PARAMETERS = ("return_state", "wait_for")


class SettingsFlow[R](Flow[..., R]):
    """A flow that validates its own parameters, since Prefect's validation logs them when it fails."""

    @override
    def __call__(self, *args: Any, **parameters: Any) -> R:  # type: ignore[override]
        self._validate_arguments(args, parameters)
        with silence_console(), ensure_api():
            return cast(R, super().__call__(*args, **parameters))

    @override
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters that Prefect stores, without any value that may be a secret."""
        parameters = dict(parameters)
        options = parameters.get("cluster_options")
        if options:
            parameters["cluster_options"] = (
                dict.fromkeys(options, "***") if isinstance(options, Mapping) else "***"
            )
        transform = parameters.get("transform")
        if transform:  # A function's closure or bound arguments may hold a secret.
            parameters["transform"] = visit_collection(transform, _replace_callable, return_data=True)
        serialized = super().serialize_parameters(parameters)
        truncated = {name: _truncate_list(value) for name, value in serialized.items()}
        return dict(visit_collection(truncated, _redact_value, return_data=True))

    @override
    def with_options(self, **options: Any) -> SettingsFlow[R]:
        """Return a copy with other options. Prefect's method returns a plain `Flow`."""
        flow = super().with_options(**options)
        flow.__class__ = type(self)
        return cast("SettingsFlow[R]", flow)

    @override
    def to_deployment(self, *args: Any, **options: Any) -> Any:
        """Create a deployment whose entry point is a module path."""
        return super().to_deployment(*args, **options | _MODULE_ENTRYPOINT)

    @override
    async def ato_deployment(self, *args: Any, **options: Any) -> Any:
        """Create a deployment whose entry point is a module path."""
        return await super().ato_deployment(*args, **options | _MODULE_ENTRYPOINT)

    def _validate_arguments(self, args: tuple[Any, ...], parameters: dict[str, Any]) -> None:
        signature = inspect.signature(self.fn)
        keywords = {name: value for name, value in parameters.items() if name not in _ENGINE_PARAMETERS}
        for name in keywords:
            if name not in signature.parameters:
                suggestion = format_suggestion(name, signature.parameters)
                raise UsageError(f'{self.name} has no parameter "{name}". {suggestion}')
        try:
            signature.bind(*args, **keywords)
        except TypeError as error:
            raise UsageError(f"{self.name}: {error}.") from None


def define_flow[R](*models: type[StrictModel]) -> Callable[[Callable[..., R]], SettingsFlow[R]]:
    """Create a decorator that turns a function into a flow.

    Args:
        *models: Their fields become the flow's parameters, with their types, defaults and descriptions.

    Returns:
        The decorator.
    """

    def create_flow(function: Callable[..., R]) -> SettingsFlow[R]:
        function.__signature__ = build_signature(models)  # type: ignore[attr-defined]
        return SettingsFlow(function, validate_parameters=False, persist_result=False)

    return create_flow


def _truncate_list(value: Any) -> Any:
    if isinstance(value, list) and len(value) > _MAX_STORED_ITEMS:
        return [*value[:_MAX_STORED_ITEMS], f"and {len(value) - _MAX_STORED_ITEMS:,} more"]
    return value


def _redact_value(value: Any) -> Any:
    return redact_text(redact_url(value)) if isinstance(value, str) else value


def _replace_callable(value: Any) -> Any:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value
