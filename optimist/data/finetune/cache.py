"""The example cache: tokenized examples as memory-mapped arrays. docs/reference/formats.md describes its files."""

import hashlib
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from args import UsageError
from optimist.data.finetune.report import Report
from optimist.data.finetune.samples import Choice, MultipleChoiceSet, Sample
from optimist.data.finetune.truncation import TokenizedExample
from optimist.utils import files

FORMAT_VERSION = 1
# `sequence` is where a sample's whole sequence starts in the tokens. `start` and `stop` count from there.
SAMPLE = np.dtype(
    [("sequence", "<i8"), *((name, "<u4") for name in ("start", "stop", "targets", "max_id")), ("hash", "<u8")]
)
# A question's prompt and options follow each other in the tokens. Their lengths are in `lengths`.
QUESTION = np.dtype([(name, "<i8") for name in ("sample", "tokens", "lengths", "options", "answer", "longest")])
_DTYPES: dict[str, Any] = {
    "is_target": "?",
    "samples": SAMPLE,
    "examples": "<i8",
    "questions": QUESTION,
    "lengths": "<u4",
    "keys": [("prompt", "<u8"), ("whole", "<u8")],
}


class Chunk(NamedTuple):
    """The arrays of some examples, with offsets that count from its own start."""

    arrays: dict[str, np.ndarray]
    report: Report


def pack(examples: Iterable[TokenizedExample], report: Report) -> Chunk:
    tokens = [np.zeros(0, np.uint32)]
    is_target = [np.zeros(0, bool)]
    samples, questions, ends, keys = [], [], [], []
    lengths: list[int] = []
    size = 0
    for example in examples:
        previous = None
        for ids, targets, start, stop in example.samples:
            if ids is not previous:  # a text's windows share their sequence
                end = max(sample.stop for sample in example.samples if sample.ids is ids)
                tokens.append(ids[:end])
                is_target.append(targets[:end])
                previous = ids
                sequence = size
                size += end
            span = ids[start:stop].astype("<u4")
            counted = targets[start + 1 : stop]
            digest = hashlib.blake2b(span.tobytes() + counted.tobytes(), digest_size=8).digest()
            samples.append(
                (sequence, start, stop, np.count_nonzero(counted), span.max(), int.from_bytes(digest, "little"))
            )
        if example.choice:
            prompt, options, answer = example.choice
            questions.append(
                (len(samples) - 1, size, len(lengths), len(options), answer, len(prompt) + max(map(len, options)))
            )
            for part in (prompt, *options):
                tokens.append(part)
                is_target.append(np.zeros(len(part), bool))
                lengths.append(len(part))
                size += len(part)
        ends.append(len(samples))
        keys.append(example.keys)
    tables: dict[str, Any] = {"samples": samples, "examples": ends, "questions": questions, "lengths": lengths}
    arrays = {name: np.array(rows, _DTYPES[name]) for name, rows in (tables | {"keys": keys}).items()}
    return Chunk(arrays | {"tokens": np.concatenate(tokens), "is_target": np.concatenate(is_target)}, report)


def write_arrays(folder: Path, chunks: Iterable[Chunk], vocab_size: int) -> tuple[dict[str, Any], Report]:
    """Returns the manifest's description of the arrays, and the chunks' joint report."""
    dtypes = _DTYPES | {"tokens": "<u2" if vocab_size <= 1 << 16 else "<u4"}
    sizes = dict.fromkeys(dtypes, 0)
    checksums = dict.fromkeys(dtypes, 0)
    report = Report()
    with ExitStack() as stack:
        streams = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in dtypes}
        for arrays, chunk_report in chunks:
            arrays["samples"]["sequence"] += sizes["tokens"]
            arrays["examples"] += sizes["samples"]
            for column, counted in (("sample", "samples"), ("tokens", "tokens"), ("lengths", "lengths")):
                arrays["questions"][column] += sizes[counted]
            for name, array in arrays.items():
                content = array.astype(dtypes[name]).tobytes()
                streams[name].write(content)
                sizes[name] += len(array)
                checksums[name] = zlib.crc32(content, checksums[name])
            report.merge(chunk_report)
    return {"format_version": FORMAT_VERSION, "dtype": dtypes["tokens"], "sizes": sizes, "crc32": checksums}, report


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    files.write_json(folder / "manifest.json", manifest | {"checksum": files.fingerprint(manifest)})


def is_intact(folder: Path) -> bool:
    try:
        manifest = files.read_json(folder / "manifest.json")
        if manifest.pop("checksum", None) != files.fingerprint(manifest):
            return False
        for name, expected in manifest["crc32"].items():
            checksum = 0
            with (folder / f"{name}.bin").open("rb") as stream:
                while block := stream.read(1 << 22):
                    checksum = zlib.crc32(block, checksum)
            if checksum != expected:
                return False
    except (UsageError, OSError):
        return False
    return True


class ExampleCache:
    def __init__(self, folder: Path) -> None:
        self.manifest = manifest = files.read_json(folder / "manifest.json")
        files.check_format_version(folder, manifest["format_version"], FORMAT_VERSION)
        self.report = Report.from_dict(manifest["report"])

        def load(name: str, dtype: Any) -> np.ndarray:
            size = manifest["sizes"].get(name)
            return np.asarray(np.memmap(folder / f"{name}.bin", dtype, "r", shape=size)) if size else np.zeros(0, dtype)

        self.tokens = load("tokens", manifest["dtype"])
        arrays = map(load, _DTYPES, _DTYPES.values())
        self.is_target, self.samples, self.examples, self.questions, self.lengths, self.keys = arrays

    def all_samples(self) -> "SampleSet":
        return SampleSet(self, np.ones(len(self.samples), bool))


class SampleSet(Sequence[Sample]):
    """The samples of a cache for which `is_member` is true."""

    def __init__(self, cache: ExampleCache, is_member: np.ndarray) -> None:
        self.cache = cache
        self.is_member = is_member
        self.table = cache.samples if is_member.all() else cache.samples[is_member]
        self.questions = cache.questions[is_member[cache.questions["sample"]]]

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: Any) -> Sample:  # type: ignore[override]
        sequence, start, stop, *_ = self.table[index].item()
        span = slice(sequence, sequence + stop)
        return Sample(self.cache.tokens[span], self.cache.is_target[span], start, stop)

    def digest(self) -> str:
        return hashlib.sha256(self.table["hash"].tobytes()).hexdigest()

    def lengths(self) -> np.ndarray:
        return self.table["stop"] - self.table["start"] - 1

    def multiple_choice(self) -> MultipleChoiceSet:
        return MultipleChoiceSet(_Questions(self.cache, self.questions))

    def longest(self, with_scoring: bool = False) -> int:
        """Of the samples, and if asked of the sequences that scoring the questions makes."""
        scored = self.questions["longest"].max(initial=0) if with_scoring else 0
        return int(max(scored, self.lengths().max(initial=0)))

    def max_token_id(self) -> int:
        return int(self.table["max_id"].max(initial=0))


@dataclass(frozen=True)
class _Questions(Sequence[Choice]):
    cache: ExampleCache
    table: np.ndarray

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: Any) -> Choice:  # type: ignore[override]
        _, start, lengths, count, answer, _ = self.table[index].item()
        ends = np.cumsum(self.cache.lengths[lengths : lengths + count + 1], dtype=np.int64)
        prompt, *options = np.split(self.cache.tokens[start : start + ends[-1]], ends[:-1])
        return Choice(prompt, options, answer)
