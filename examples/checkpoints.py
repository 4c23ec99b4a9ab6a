"""Checkpoints for the examples: the step count, and the `state_dict` of each component."""

from pathlib import Path

import torch


def load_checkpoint(path: Path, components: dict) -> int:
    """Restore the components from a checkpoint, if there is one.

    Args:
        path: The checkpoint file.
        components: Objects with `load_state_dict`, by name.

    Returns:
        The number of completed steps, which is 0 without a checkpoint.
    """
    if not path.exists():
        return 0
    step, states = torch.load(path)
    for name, component in components.items():
        component.load_state_dict(states[name])
    return step


def save_checkpoint(path: Path, components: dict, step: int) -> None:
    """Replace the checkpoint atomically, so that a job that is killed meanwhile keeps the previous one.

    Args:
        path: The checkpoint file.
        components: Objects with `state_dict`, by name.
        step: The number of completed steps.
    """
    states = {name: component.state_dict() for name, component in components.items()}
    temporary_path = path.with_suffix(".new")
    torch.save((step, states), temporary_path)
    temporary_path.replace(path)
