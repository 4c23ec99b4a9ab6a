"""Read a YAML file of settings."""

import os
from pathlib import Path
from typing import Any, override

import yaml

from shardmill.errors import UsageError


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects duplicate keys. PyYAML keeps only the last, which would silently drop a rule."""

    @override
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f'"{key.value}" is set twice', problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a YAML file whose top level is a mapping.

    Args:
        path: A local file.

    Returns:
        The mapping, which is empty for an empty file.

    Raises:
        UsageError: If the file is unreadable or invalid, has a duplicate key, or holds no mapping.
    """
    try:
        document = yaml.load(Path(path).read_bytes(), _UniqueKeyLoader)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} is not valid YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    if not isinstance(document, dict | None):
        raise UsageError(
            f'{path} must hold a mapping, with one "name: value" on each line, got {type(document).__name__}.'
        )
    return document or {}
