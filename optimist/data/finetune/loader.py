"""Tokenizes files of examples into the cache, once."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from args import UsageError
from optimist.data.finetune import cache
from optimist.data.finetune.cache import Chunk, ExampleCache, SampleSet
from optimist.data.finetune.encoder import ExampleEncoder, prompt_ids_change
from optimist.data.finetune.reading import RawExample, read_examples
from optimist.data.finetune.report import Report
from optimist.data.finetune.splitting import keys_of
from optimist.data.finetune.truncation import TokenizedExample
from optimist.data.finetune.unread_columns import check_columns
from optimist.data.parallel import map_in_order
from optimist.data.sources import READING_VERSION, SourceFile
from optimist.utils import console, files
from optimist.utils.refusals import refuse_new_run

_KEY_SALT = "0.1.0"  # it is in the names of stored caches
CHUNK_EXAMPLES = 512
CHUNK_CHARACTERS = 1 << 20
_CHANGED_PROMPT = (
    "this tokenizer gives the end of the generation prompt other ids once a reply follows it. "
    "Training takes the ids of the whole chat, as transformers does."
)


class ExampleLoader:
    """Loads the files of one run.

    Attributes:
        report: Of all that it has loaded.
        stop_ids: For each prompt style in that, the id that ends a reply.
    """

    def __init__(self, encoder: ExampleEncoder) -> None:
        self.encoder = encoder
        self.data = encoder.data
        self.report = Report()
        self.stop_ids: dict[str, int] = {}
        self._added_ids = list(encoder.tokenizer.backend.get_added_tokens_decoder())

    def load(self, sources: list[SourceFile]) -> SampleSet:
        stamps = [[str(source.path), *source.stamp()] for source in sources]
        key = [cache.FORMAT_VERSION, READING_VERSION, _KEY_SALT, self.encoder.cache_key(), stamps]
        loaded = self._open(key, sources)
        # The checkpoint's styles are not in the key, or a run's first resume would tokenize again.
        styles = {kind: self.encoder.select_style(kind) for kind in loaded.report.style_by_kind()}
        if styles != loaded.report.style_by_kind():
            loaded = self._open([key, styles], sources)
        self.report.merge(loaded.report)
        self.stop_ids |= loaded.manifest["stop_ids"]
        loaded.report.raise_refusals()
        check_columns(loaded.report, self.data, len(loaded.examples))
        self.check_has_samples(loaded.all_samples(), str(sources[0].path))
        self._check_truncation(loaded)
        return loaded.all_samples()

    def _check_truncation(self, loaded: ExampleCache) -> None:
        report, limit, examples = loaded.report, self.data.max_truncated, len(loaded.examples)
        if limit is not None and report.cut > limit * examples:
            refuse_new_run(
                f"train.max_seq_length is {self.encoder.length:,}, which would cut {report.cut:,} of {examples:,} "
                "examples, so the model would not learn how they end.",
                {
                    "To keep them whole, with more memory": f"--train.max_seq_length {report.longest}",
                    "To cut them": "--data.max_truncated 1",
                },
            )

    def check_has_samples(self, samples: SampleSet, name: str) -> None:
        if samples:
            return
        self.report.print_warnings()
        needed = self.report.length_needed
        if needed:
            raise UsageError(
                f"no example of {name} has a target within {self.encoder.length:,} tokens. "
                f"The shortest needs a train.max_seq_length of {needed:,}."
            )
        notes = "".join(f" It {note.format('some')}." for note in self.report.notes if note.startswith("left out"))
        raise UsageError(f"{name} has no example with anything to learn.{notes}")

    def fingerprint(self, parts: Iterable[SampleSet], weights: list[float]) -> str:
        """Of the training samples. Moving the files, or saving them in another format, does not change it."""
        digests = [part.digest() for part in parts]
        return files.fingerprint([digests, [weight / sum(weights) for weight in weights]])

    def tokenize(self, sources: list[SourceFile]) -> Iterator[Chunk]:
        return map_in_order(self._tokenize_chunk, _in_chunks(self._read(sources)))

    def _open(self, key: list[Any], sources: list[SourceFile]) -> ExampleCache:
        folder = files.cache_root(self.data.cache_dir) / "examples" / files.fingerprint(key)
        return ExampleCache(files.cached_folder(folder, lambda staging: self._build(staging, sources), cache.is_intact))

    def _build(self, folder: Path, sources: list[SourceFile]) -> None:
        try:
            manifest, report = cache.write_arrays(folder, self.tokenize(sources), self.encoder.tokenizer.vocab_size)
            styles = {style: self.encoder.template(style) for style in report.style_by_kind().values()}
            if "chat" in styles and prompt_ids_change(styles["chat"]):
                report.warnings[_CHANGED_PROMPT] = [0, "", ""]
            stop_ids = {style: template.stop_id for style, template in styles.items()}
            cache.write_manifest(folder, manifest | {"report": report.to_dict(), "stop_ids": stop_ids})
        except OSError as error:
            raise files.cache_error(folder.parent, error) from error

    def _read(self, sources: list[SourceFile]) -> Iterator[RawExample]:
        sizes = [source.path.stat().st_size for source in sources]
        markers = self.encoder.tokenizer.end_of_text_markers
        done = 0
        with console.ProgressBar("Tokenizing", sum(sizes), as_percentage=True) as bar:
            for source, size in zip(sources, sizes, strict=True):
                yield from read_examples(source, self.data, lambda at: bar.show(done + at), markers)  # noqa: B023
                done += size

    def _tokenize_chunk(self, examples: list[RawExample]) -> Chunk:
        report = Report()

        def encode(raw: RawExample) -> TokenizedExample:
            conversation = raw.parse(report)
            return self.encoder.encode(conversation, raw.where, report)._replace(keys=keys_of(conversation))

        chunk = cache.pack(map(encode, examples), report)
        targets = chunk.arrays["tokens"][chunk.arrays["is_target"]]
        report.added_targets = np.intersect1d(targets, self._added_ids).tolist()
        return chunk


def _in_chunks(examples: Iterator[RawExample]) -> Iterator[list[RawExample]]:
    chunk, size = [], 0
    for example in examples:
        chunk.append(example)
        size += example.size
        if len(chunk) >= CHUNK_EXAMPLES or size >= CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
