"""How the first release read examples, frozen. A run that it started resumes on the samples that it started with.

It drops what today's reading keeps, so nothing else may use it. It leaves out that release's checks, which the files
have passed: the samples' hash shows whether they are still the same.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from litgpt.prompts import prompt_styles

from args import UsageError
from optimist import console, files
from optimist.data.examples import cache, multiple_choice
from optimist.data.examples.conversation import Segment, join_paragraphs
from optimist.data.examples.dataset import ExampleData, load_example_data
from optimist.data.examples.encoder import ExampleEncoder
from optimist.data.examples.loader import ExampleLoader
from optimist.data.examples.multiple_choice import LETTERS, Question
from optimist.data.examples.report import Report
from optimist.data.examples.row import Row
from optimist.data.examples.templates import ESCAPE, PromptTemplate
from optimist.data.examples.tokenize import encode_by_prefix
from optimist.data.examples.truncation import TokenizedExample, Truncation
from optimist.data.readers import read_records, read_text
from optimist.data.readers.csv import ColumnSpec
from optimist.data.readers.record import Record, find_column, normalize_name
from optimist.data.sources import FILE_RULES_VERSION, SourceFile, file_rules, find_files
from optimist.data.splits import Splits

_SCHEMAS = {  # the required and the optional roles
    "chat": (("messages",), ("system",)),
    "choice": (("question", "options", "answer"), ()),
    "instruction": (("instruction", "output"), ("input", "system")),
    "completion": (("prompt", "completion"), ()),
    "text": (("text",), ()),
}
_ALIASES = {
    "messages": ("messages", "conversations", "conversation"),
    "options": ("options", "choices"),
    "answer": ("answer_idx", "cop", "answer"),
    "instruction": ("instruction", "question", "input"),
    "input": ("input", "context"),
    "output": ("output", "response", "answer"),
    "system": ("system", "system_prompt"),
    "completion": ("completion", "response"),
}
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"}
_PROBE = "Optimist probe"


def resume_data(checkpoint: Path, encoder: ExampleEncoder, part: str) -> ExampleData | None:
    """None unless the first release started the run, and on these examples."""
    manifest = files.read_json(checkpoint / "checkpoint.json")
    if manifest.get("file_rules", 1) != 1:
        return None
    started = _quietly(lambda: load_example_data(_Loader(encoder), part))
    if started is None or started.fingerprint != manifest["identity"]["corpus"].split()[0]:
        return None
    with file_rules(FILE_RULES_VERSION):
        today = _quietly(lambda: load_example_data(ExampleLoader(encoder), part))
    if today is None or _hashes(today) != _hashes(started):
        console.warn(
            "this run goes on with its examples as the first release read them. A new run would read them "
            "differently: --preview, without --resume, shows how."
        )
    return started


def _quietly(load: Callable[[], ExampleData]) -> ExampleData | None:
    try:
        with console.muted():
            return load()
    except UsageError:
        return None


def _hashes(data: ExampleData) -> list[bytes]:
    return [part.table["hash"].tobytes() for part in data.parts()]


class _Loader(ExampleLoader):
    reading_version = 1

    def find_splits(self, location: str | list[str], option: str) -> Splits:
        return Splits(find_files(location, self.data, option), [], [])

    def fingerprint(self, parts: Iterable[cache.SampleRange], weights: list[float]) -> str:
        digest = hashlib.sha256(repr([weight / sum(weights) for weight in weights]).encode())
        for ids, is_target, start, stop in itertools.chain(*parts):
            digest.update(b"%d " % (stop - start) + ids[start:stop].astype("<u4").tobytes())
            digest.update(is_target[start:stop].tobytes())
        return digest.hexdigest()[:24]

    def tokenize(self, sources: list[SourceFile]) -> Iterator[cache.Chunk]:
        for source in sources:
            (schema, examples), report = self._read_file(source), Report()
            style = self.encoder.settings.select_style(schema, self.data.prompt_style, self.encoder.tokenizer)
            report.styles[f"{schema} {style}"] = len(examples)
            report.columns["examples as the first release read them"] = {}
            renderer = _Renderer(self.encoder.template(style))
            truncation = Truncation(self.encoder.length, self.data.mask_prompt, Report(), "")
            yield cache.pack((renderer.tokenize(schema, example, truncation) for example in examples), report)

    def _read_file(self, source: SourceFile) -> tuple[str, list[Any]]:
        data = self.data
        if source.format == "text":
            text = "".join(read_text(source))
            if data.shape == "choice" or (data.shape == "auto" and multiple_choice.starts_with_record(text)):
                return "choice", [question for _, question in multiple_choice.read_text_records(text, source.path)]
            return "text", [{"text": text}]

        def detect(names: Iterable[str]) -> str | None:
            allowed = (schema for schema in _SCHEMAS if data.shape in ("auto", schema))
            return next((schema for schema in allowed if self._match(schema, list(names))), None)

        infer_header = multiple_choice.infer_mmlu_header if data.shape in ("auto", "choice") else None
        rows = list(read_records(source, ColumnSpec(lambda names: bool(detect(names)), "", infer_header)))
        if not rows or (schema := detect(rows[0].fields)) is None:
            raise UsageError(f"the first release could not read {source.path}.")
        columns = self._match(schema, list(rows[0].fields))
        if schema == "choice":
            return schema, self._read_questions(rows, columns)
        columns = self._match(schema, list({name: None for row in rows for name in row.fields})) or columns
        return schema, [
            {
                role: _read_turns(row, name) if role == "messages" else row.text(name, False)
                for role, name in columns.items()
            }
            for row in rows
        ]

    def _match(self, schema: str, names: list[str]) -> dict[str, Any]:
        required, optional = _SCHEMAS[schema]
        named = {
            **(self.data.columns or {}),
            **({} if self.data.text_column == "text" else {"text": self.data.text_column}),
        }
        columns: dict[str, Any] = {}
        for role, wanted in named.items():
            found = [find_column(names, str(name)) for name in (wanted if isinstance(wanted, list) else [wanted])]
            if role not in (*required, *optional) or not found or None in found:
                return {}
            columns[role] = found if isinstance(wanted, list) else found[0]
        for role in (role for role in (*required, *optional) if role not in named):
            unused = [name for name in names if name not in columns.values()]
            matches: list[Any] = [find_column(unused, name) for name in _ALIASES.get(role, (role,))]
            for pattern in ("op{}", "{}", "option_{}", "choice_{}") if role == "options" else ():
                found = list(itertools.takewhile(bool, (find_column(unused, pattern.format(x)) for x in LETTERS)))
                matches.append(found if found[1:] else None)
            if any(matches):
                columns[role] = next(filter(None, matches))
        return columns if set(required) <= set(columns) else {}

    def _read_questions(self, records: list[Record], columns: dict[str, Any]) -> list[Question]:
        read = []
        for row in (Row(record, Report()) for record in records):
            names = columns["options"]
            value = [row.value(name) for name in names] if isinstance(names, list) else row.parsed(row.value(names))
            options = multiple_choice.read_options(row, value, "options")._replace(labels=None)
            read.append((row.record, multiple_choice.read_answer(row, columns["answer"], options), options))
        index_of = multiple_choice.FORMS[multiple_choice.select_answer_form(read, self.data.answer_form)]
        return [
            Question(
                record.text(columns["question"]).strip(), options.texts, index_of(answer, options) if answer else None
            )
            for record, answer, options in read
        ]


def _read_turns(record: Record, column: str) -> list[tuple[str, str]]:
    messages, turns = Row(record, Report()).parsed(record.value(column)), []
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise record.error("the first release could not read these messages.")
    for message in (Record(record.where, fields) for fields in messages):
        speaker = normalize_name(message.text("from" if find_column(message.fields, "from") else "role"))
        content = message.value("value" if find_column(message.fields, "value") else "content")
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(Record(record.where, part).text("text") for part in content)
        turns.append((_ROLES.get(speaker, speaker), message.as_text(content, "content")))
    return turns


@dataclasses.dataclass
class _Renderer:
    template: PromptTemplate

    def tokenize(self, schema: str, example: Any, truncation: Truncation) -> TokenizedExample:
        if not (encoded := [encode_by_prefix(self.template, segments) for segments in self._render(schema, example)]):
            return TokenizedExample([])
        if schema == "choice":
            return truncation.cut_question(encoded, example.answer)
        return truncation.windows(encoded[0]) if schema == "text" else truncation.cut_end(encoded)

    def _escape(self, text: str) -> str:
        while self.template.special_pattern.search(text):
            text = self.template.special_pattern.sub(lambda match: match[0][0] + ESCAPE + match[0][1:], text)
        return text

    def _render(self, schema: str, example: Any) -> list[list[Segment]]:
        style, bos, eos, escape = self.template.style, self.template.bos, self.template.eos, self._escape
        if schema == "choice":
            replies = [] if example.answer is None else map(example.reply, range(len(example.options)))
            return [
                [Segment(bos + escape(example.prompt()), False), Segment(escape(each) + eos, True)] for each in replies
            ]
        if schema == "text":
            return [[Segment(bos + escape(example["text"]) + eos, True)]] if example["text"].strip() else []
        request, output = (
            example.get("instruction", example.get("prompt")),
            example.get("output", example.get("completion")),
        )
        system, extra = example.get("system", ""), example.get("input", "")
        if style == "chat":
            turns = example.get("messages", [("user", join_paragraphs(request, extra)), ("assistant", output)])
            turns = [("system", system), *turns] if system else turns
            return list(self._render_chat([{"role": role, "content": escape(text)} for role, text in turns]))
        request, extra, system = map(escape, (request, extra, system))
        if style == "plain":
            prompt = join_paragraphs(system, request, extra)
        elif style == "alpaca":
            prompt = prompt_styles["alpaca"]().apply(request, sys_prompt=system and f"{system}\n\n", input=extra)
        else:
            prompt = prompt_styles[style]().apply(join_paragraphs(request, extra), sys_prompt=system or None)
        prompt = prompt if prompt.startswith(bos) else bos + prompt
        return [[Segment(prompt, False), Segment(escape(output) + eos, True)]] if output.strip() else []

    def _render_chat(self, turns: list[dict[str, str]]) -> Iterator[list[Segment]]:
        render, segments = self.template.chat.render, list[Segment]()
        suffix, end = self._ending
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant" or index == 0 or not turn["content"].strip():
                continue
            prompt, whole = render(turns[:index], True), render(turns[: index + 1], False)
            if not prompt.startswith(seen := "".join(segment.text for segment in segments)):
                yield segments
                segments, seen = [], ""
            reply = whole[len(prompt) :] if whole.startswith(prompt) else turn["content"] + suffix
            before, marker, _ = reply.rpartition(end)
            segments += [
                Segment(prompt[len(seen) :], False),
                Segment((before if marker else reply.rstrip()) + end, True),
            ]
        if segments:
            yield segments

    @functools.cached_property
    def _ending(self) -> tuple[str, str]:
        """What follows a reply's text, and the token in it that ends the reply."""
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}]
        suffix = self.template.chat.render(probe, False).rpartition(_PROBE)[2]
        marker = self.template.special_pattern.search(suffix)
        return suffix, marker[0] if marker else self.template.eos
