"""A run's arguments as the YAML that `--config` takes back."""

import dataclasses

import yaml

from args import CONFIG_FORMAT_VERSION, RunArgs


def dump_config(args: RunArgs) -> str:
    fields = {"format_version": CONFIG_FORMAT_VERSION, **dataclasses.asdict(args)}
    return yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
