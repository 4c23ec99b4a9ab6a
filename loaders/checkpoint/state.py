"""A loader's saved position. It is small, JSON-safe, and the same on every rank."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from shardmill.errors import ShardmillError
from shardmill.loaders.plan.cursor import Cursor

STATE_FORMAT = 3


class StateError(ShardmillError, ValueError):
    """A state does not belong to this loader."""


class DatasetState(msgspec.Struct, frozen=True, omit_defaults=True):
    """Identifies one dataset's version, selection and batching policy in a saved state."""

    url: str
    identity: str = msgspec.field(name="dataset")
    version: int | str
    selection: str
    """For messages. `digest` determines whether two selections are the same."""
    digest: str
    seq_len: int | None
    element_count: int = msgspec.field(name="count")
    """The elements that it contributes to an epoch."""
    size: int | None = None
    """The elements in one source epoch. Format 1 lacks it."""
    binning: str | None = msgspec.field(name="bundles", default=None)


class MixtureCursors(msgspec.Struct, frozen=True):
    """Each dataset's cursor at the start of `epoch`, after the mixture, lanes or buffer size changed."""

    epoch: int
    cursors: list[Cursor]
    removed: list[tuple[DatasetState, Cursor]]
    """Datasets that have left the mixture, and may return."""


class EpochPosition(msgspec.Struct, frozen=True):
    """An offset in an epoch's global stream, with the parameters on which that epoch's order depends."""

    epoch: int
    offset: int = msgspec.field(name="position")
    lane_count: int = msgspec.field(name="lanes")
    buffer_size: int = msgspec.field(name="window")
    mixture_cursors: MixtureCursors | None = msgspec.field(name="carried", default=None)
    is_legacy: bool = msgspec.field(name="legacy", default=True)
    """Whether the epoch began under state format 1 or 2, which lack this key, and keeps their order."""


class LoaderState(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `state_dict()`: the parameters of the order, the datasets, and the position."""

    format: int = STATE_FORMAT
    shuffle: bool
    seed: int
    datasets: list[DatasetState] = msgspec.field(name="parts")
    position: EpochPosition = msgspec.field(name="place")

    def to_dict(self) -> dict[str, Any]:
        """Return a dict whose keys never vary, since the values of varying structure are JSON text.

        `torch.distributed.checkpoint` flattens a state, and loads only the keys that a fresh state has.
        """
        state: dict[str, Any] = msgspec.to_builtins(self)
        state["parts"] = msgspec.json.encode(self.datasets).decode()
        state["place"]["carried"] = msgspec.json.encode(self.position.mixture_cursors).decode()
        return state

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> LoaderState:
        """Read a state of any format.

        Args:
            state: A result of `to_dict`, from this release or an earlier one.

        Returns:
            The state, whose `format` is the one that was saved.

        Raises:
            StateError: If `state` is malformed, or from a later release.
        """
        state_format = state.get("format") if isinstance(state, Mapping) else None
        if isinstance(state_format, int) and state_format > STATE_FORMAT:
            raise StateError(
                f"The state has format {state_format}, but this release reads up to {STATE_FORMAT}. Upgrade."
            )
        try:
            if state_format == STATE_FORMAT:
                position = {**state["place"], "carried": json.loads(state["place"]["carried"])}
                state = {**state, "parts": json.loads(state["parts"]), "place": position}
            return msgspec.convert(state, cls)
        except (KeyError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise StateError(f"This is no state from a shardmill loader's state_dict(): {error}.") from None


def validate_match(
    name: str, saved: object, current: object, descriptions: tuple[object, object] | None = None
) -> None:
    """Check that a value has not changed since the state was saved.

    Args:
        name: What the value is, for the message.
        saved: The value in the state.
        current: The value in this job.
        descriptions: What the message shows in place of `saved` and `current`.

    Raises:
        StateError: If the values differ.
    """
    if saved != current:
        saved_text, current_text = descriptions or (saved, current)
        raise StateError(
            f"Cannot resume: the {name} is {saved_text} in the state, but {current_text} here. "
            "Use the same as before, or start without the state."
        )
