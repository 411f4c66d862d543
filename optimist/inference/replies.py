"""`optimist generate --data.path`: a reply to each row of a file."""

import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from args import ExampleArgs, UsageError
from optimist.data.finetune.encoder import ExampleEncoder
from optimist.data.finetune.prompts import PromptRow, read_prompts
from optimist.data.finetune.report import Report
from optimist.data.finetune.templates import PromptTemplate
from optimist.data.sources import find_files
from optimist.data.tokenizer import Tokenizer
from optimist.inference.loaded import LoadedModel
from optimist.inference.reply_file import ReplyFile, open_reply_file
from optimist.inference.run_data import with_trained_columns
from optimist.model.decoding import Completion, Decoder, Prompt
from optimist.model.sampling import Sampling
from optimist.utils import console


@dataclasses.dataclass(frozen=True)
class Request:
    """What is asked for each prompt. Without `samples` it is one reply, and otherwise a list of them."""

    max_new_tokens: int
    samples: int | None
    seed: int
    sampling: dict[str, float | None]

    def prompt(self, ids: list[int], row: int) -> Prompt:
        return Prompt(ids, self.max_new_tokens, (self.seed, row), self.samples or 1)


def reply_to_file(
    model: LoadedModel, data: ExampleArgs, out: Path, request: Request, batch_size: int | None
) -> dict[str, int]:
    sources = find_files(data.path or "", data, "data.path")
    data = with_trained_columns(model.folder, data, sources)
    encoder = ExampleEncoder(data, model.tokenizer, model.saved.spec.sample_length(None), model.prompts)

    # A first pass refuses a broken file before any time is spent on it, and sizes the job.
    report, rows, longest = Report(), 0, 0
    templates: dict[PromptTemplate, None] = {}
    for row in read_prompts(sources, encoder, report):
        rows, longest = rows + 1, max(longest, len(row.ids))
        templates |= {row.template: None} if row.template else {}
    console.say(f"{'Data':<9} {console.plural(rows, 'row')} of {report.description()}")
    sampling = model.sampling([*templates] or [model.template()], request.samples or 1, **request.sampling)
    settings = {
        "model": model.saved.fingerprint(),
        "precision": model.precision,
        "prompts": [model.tokenizer.fingerprint, data.columns, sorted(report.styles)],
        **dataclasses.asdict(request),
    }
    counts: Counter[str] = Counter(rows=rows)
    with open_reply_file(out, settings, "replies" if request.samples else "reply") as file:
        waiting = read_prompts(sources, encoder, Report())
        done, waiting = file.skip_finished(waiting)
        if done:
            console.say(f"{out} has the replies to {done:,} of them already.")
        if done < rows:
            decoder = model.decoder(longest + request.max_new_tokens, batch_size)
            with console.ProgressBar("Replying", rows, done) as bar:
                for row, completions in _complete(
                    decoder, model.tokenizer, enumerate(waiting, done), request, sampling
                ):
                    _write(file, row, completions, model.tokenizer, request, counts)
                    bar.show(file.rows, f"{counts['new_tokens']:,} new tokens")
        counts["errors"] = file.errors
    _say_outcome(out, counts, file.first_error)
    return {name: counts[name] for name in ("rows", "errors", "new_tokens", "unfinished")}


def _complete(
    decoder: Decoder, tokenizer: Tokenizer, rows: Iterator[tuple[int, PromptRow]], request: Request, sampling: Sampling
) -> Iterator[tuple[PromptRow, list[Completion]]]:
    """In order. A row that has an error has no completions."""
    pending: deque[PromptRow] = deque()

    def prompts() -> Iterator[Prompt]:
        for number, row in rows:
            try:
                decoder.check_fits(row.ids)
                tokenizer.check_token_id(max(row.ids, default=0), decoder.model.vocab_size)
            except UsageError as error:
                row = row._replace(ids=[], error=str(error))
            pending.append(row)
            if not row.error:
                yield request.prompt(row.ids, number)

    for completions in itertools.chain(decoder.complete(prompts(), sampling), [[]]):
        while pending and pending[0].error:
            yield pending.popleft(), []
        if pending:
            yield pending.popleft(), completions


def _write(
    file: ReplyFile,
    row: PromptRow,
    completions: list[Completion],
    tokenizer: Tokenizer,
    request: Request,
    counts: Counter[str],
) -> None:
    is_plain = row.template is not None and row.template.style == "plain"
    texts: Any = [tokenizer.decode_after(row.ids if is_plain else [], each.text_ids) for each in completions]
    file.write(row, None if row.error else texts if request.samples else texts[0])
    counts["new_tokens"] += sum(len(each.ids) for each in completions)
    counts["unfinished"] += sum(each.end != "stop" for each in completions)


def _say_outcome(out: Path, counts: Counter[str], first_error: str) -> None:
    console.say(f"Wrote {out}, with {console.plural(counts['rows'], 'line')}.")
    if counts["unfinished"]:
        console.say(f"Replies that were cut short, at max_new_tokens or the model's context: {counts['unfinished']:,}.")
    if counts["errors"]:
        console.warn(
            console.printable(
                f"there is an error in place of a reply for {console.plural(counts['errors'], 'row')}. "
                f"The first is {first_error}"
            )
        )
