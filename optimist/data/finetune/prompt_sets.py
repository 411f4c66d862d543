"""Prompts for a run that trains on what the model writes. Each keeps its row's columns, which rewards may need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from args import RunArgs, UsageError
from optimist.data import spreading
from optimist.data.finetune.encoder import ExampleEncoder
from optimist.data.finetune.prompts import PromptRow, read_prompts
from optimist.data.finetune.report import Report
from optimist.data.run_files import find_run_files
from optimist.data.sampler import Mixture
from optimist.data.sources import SourceFile, fingerprint_files
from optimist.data.training_data import TrainingData
from optimist.interfaces import IGNORE_INDEX, Batch
from optimist.utils import console, files

ROWS = "rows"


@dataclass(frozen=True)
class Prompts:
    """A batch's `extras` have its rows, each with its number. Its one target only serves a pass that warms up."""

    rows: Sequence[PromptRow]

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Sequence[int]) -> Batch:
        rows = [self.rows[index] for index in indices]
        inputs = np.concatenate([row.ids for row in rows])[None]
        targets = np.full_like(inputs, IGNORE_INDEX)
        targets[0, 0] = inputs[0, 0]
        ends = np.cumsum([len(row.ids) for row in rows])
        batch = Batch(inputs, targets, inputs.size, np.split(np.arange(inputs.size), ends[:-1]))
        batch.extras[ROWS] = list(zip(indices, rows, strict=True))
        return batch

    def fingerprint(self) -> str:
        return files.fingerprint([[row.ids, repr(row.columns)] for row in self.rows])


def load_prompts(args: RunArgs, encoder: ExampleEncoder, tools: Sequence[dict[str, Any]] = ()) -> TrainingData:
    """All of them are held in memory. `tools` are the definitions that each prompt gets."""
    if args.data.path is None:
        raise UsageError(f"{args.objective.name} needs prompts: give --data.path.")
    found, report = find_run_files(args.data, args.eval.part), Report()

    def read(sources: list[SourceFile]) -> list[PromptRow]:
        rows = list(read_prompts(sources, encoder, report, tools))
        for row in rows:
            if row.error:
                raise UsageError(f"{row.where}: {row.error}")
            if len(row.ids) >= encoder.length:
                room = f"train.max_seq_length of {encoder.length:,} leaves no room for a reply"
                raise UsageError(f"{row.where}: the prompt takes {len(row.ids):,} tokens, so {room}. Shorten it.")
        return rows

    train = {name: read(sources) for name, sources in found.train.items()}
    style, by_kind = report.main_style(), report.style_by_kind()
    held_out = {name: read(sources) for name, sources in found.validation.items()}
    for name, val_name in found.to_split.items():
        train[name], val, test = _split(train[name], args)
        held_out[val_name] = test if args.eval.part == "test" else val
    sets = {name: Prompts(rows) for name, rows in train.items()}
    validation = {name: Prompts(rows) for name, rows in held_out.items() if rows}
    rows = [row for each in (*train.values(), *held_out.values()) for row in each]
    weights = [weight for _, weight in args.data.mixture()]
    trained = {tuple(row.ids) for each in train.values() for row in each}
    repeats = sum(tuple(row.ids) in trained for each in held_out.values() for row in each)
    counts = [sum(map(len, part.values())) for part in (sets, validation)]
    description = (
        f"{', '.join(sets)}: {console.plural(counts[0], 'prompt')} to train on and {counts[1]:,} to validate on"
    )
    return TrainingData(
        train=Mixture(dict(sets), weights) if len(sets) > 1 else next(iter(sets.values())),
        validation=validation,
        max_seq_length=min(encoder.length, max(len(row.ids) for row in rows) + args.objective.max_new_tokens),
        identity={
            "tokenizer": encoder.tokenizer.fingerprint,
            "corpus": files.fingerprint([[each.fingerprint() for each in sets.values()], weights]),
        },
        description={"Data": f"{description}, in the style {style}"},
        tokenizer=encoder.tokenizer,
        max_token_id=max(max(row.ids) for row in rows),
        variable_length=True,
        sample_prompt=next(iter((validation or sets).values())).rows[0].ids,
        sample_stop_id=encoder.template(style).stop_id,
        save_files=encoder.settings.after_training(style, by_kind).save,
        validation_fingerprint=" ".join(each.fingerprint() for each in validation.values()),
        files_fingerprint=fingerprint_files(found.train.values()),
        validation_overlap=f"{console.plural(repeats, 'validation prompt')} also in the training data"
        if repeats
        else "",
    )


def _split(rows: list[PromptRow], args: RunArgs) -> list[list[PromptRow]]:
    weights = args.data.split_weights()
    if args.data.split_by == "position":
        parts = np.repeat(np.arange(3), spreading.part_sizes(len(rows), weights))
    else:
        keys = [spreading.key_of(np.array(row.ids, "<u4").tobytes()) for row in rows]
        parts = spreading.spread_parts(np.array(keys, np.uint64), weights)
    return [[row for row, own in zip(rows, parts, strict=True) if own == part] for part in range(3)]
