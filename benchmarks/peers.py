"""The peers' environments, installed from `benchmarks/constraints/` when they are first needed."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_PINS = ROOT / "benchmarks" / "constraints"
_OLDER = ("datatrove", "mosaic")
"""They need libraries that have no build for the project's Python."""


def get_interpreter(tool: str) -> Path:
    """Return the Python of `tool`'s environment, which is installed if it is missing or outdated."""
    if tool in ("floor", "shardmill"):
        return Path(sys.executable)
    name, python = ("older", "3.13") if tool in _OLDER else ("peers", sys.executable)
    environment = ROOT / ".bench" / "envs" / name
    pins = _PINS / f"{name}.txt"
    installed_pins = environment / "installed.txt"
    if not installed_pins.exists() or installed_pins.read_text() != pins.read_text():
        uv = [sys.executable, "-m", "uv", "-q"]
        subprocess.run([*uv, "venv", "--clear", "--python", python, environment], check=True)
        install = [*uv, "pip", "install", "--compile-bytecode", "--python", environment, "-r", pins]
        subprocess.run(install, check=True)
        installed_pins.write_text(pins.read_text())
    return environment / "bin" / "python"
