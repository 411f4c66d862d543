"""The presets in `config_hub`."""

import dataclasses
from pathlib import Path

import config_hub
from args import UsageError
from optimist.cli.settings import Setting, read_file
from optimist.text import did_you_mean

_ROOT = Path(config_hub.__file__).parent


def presets() -> dict[str, Path]:
    return {path.relative_to(_ROOT).with_suffix("").as_posix(): path for path in sorted(_ROOT.rglob("*.yaml"))}


def summary(path: Path) -> str:
    """A preset's first line says what it is."""
    return path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")


def find_config(name: str, beside: Path = Path()) -> Path:
    path = beside / Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    known = presets()
    preset = name.removeprefix("config_hub/").removesuffix(".yaml")
    if preset not in known:
        nearest = did_you_mean(preset, known)
        raise UsageError(f"--config: {name} is neither a file nor a preset.{nearest} `optimist presets` lists them.")
    return known[preset]


def read_config(name: str, beside: Path = Path()) -> list[Setting]:
    path = find_config(name, beside)
    is_preset = path.resolve().is_relative_to(_ROOT.resolve())
    return [dataclasses.replace(setting, in_a_preset=is_preset) for setting in read_file(path, name)]
