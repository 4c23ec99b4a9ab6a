"""The `transform` setting."""

import pickle
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    model_validator,
)

from shardmill.tasks.config.closures import Closure, capture_function
from shardmill.tasks.config.model import StrictModel, wrap_in_list
from shardmill.tasks.config.user_code import compute_code_digest, load_function


def _validate_import_path(path: str) -> str:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", path) or ".py:" in path:
        raise ValueError('write it as "module:function", such as "cleaning:tidy" for cleaning.py')
    return path


ImportPath = Annotated[str, AfterValidator(_validate_import_path)]


class Transform(StrictModel):
    """A user-defined function that runs on every row, before the rules."""

    function: ImportPath = Field(
        description='As "module:function". The module may be in the working directory.'
    )
    per: Literal["row", "batch"] = Field(
        default="row", description="Whether it takes one dict, or a pyarrow RecordBatch."
    )
    depends_on: Annotated[list[str], BeforeValidator(wrap_in_list)] = Field(
        default=[],
        description="The local files or directories that it reads. Changing one counts as changing its code.",
    )

    _closure: Closure | None = PrivateAttr(default=None)

    @model_validator(mode="wrap")
    @classmethod
    def _capture_callable(cls, raw_value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Accept a callable for `function`, and either form of `function` for the entire setting."""
        if isinstance(raw_value, str) or callable(raw_value):
            raw_value = {"function": raw_value}
        if not (isinstance(raw_value, Mapping) and callable(raw_value.get("function"))):
            return validate(raw_value)
        import_path, closure = capture_function(raw_value["function"])
        transform = validate({**raw_value, "function": import_path})
        transform._closure = closure
        return transform

    def with_function_of(self, other: Transform) -> Self:
        """Attach a closure to settings that were restored from a dataset, which stores only its name.

        Args:
            other: A transform with the same `function`, as the user passed it.

        Returns:
            A copy that calls the same function as `other`.
        """
        copy = self.model_copy()
        copy._closure = other._closure
        return copy

    def load_function(self) -> Callable[..., Any]:
        """Unpickle or import the function.

        Returns:
            The function.

        Raises:
            UsageError: If it cannot be imported.
        """
        return pickle.loads(self._closure.pickled) if self._closure else load_function(self.function)

    def compute_digest(self) -> str:
        """Hash the function's code.

        Returns:
            A hexadecimal digest, which does not cover `depends_on`.

        Raises:
            UsageError: If the function cannot be imported.
        """
        return self._closure.digest if self._closure else compute_code_digest(self.function)
