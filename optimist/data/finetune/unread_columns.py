"""Decides whether a column that has no role may be left out. Ids, tags and copies may, and other text may not."""

import re
import shlex
from typing import Any

from args import ExampleArgs, split_names
from optimist.data.finetune.conversation import strings_in
from optimist.data.finetune.report import Report
from optimist.data.readers.record import normalize_name
from optimist.utils import console
from optimist.utils.refusals import refuse_new_run

# What public data sets say about an example. Nobody means to train on these, however long they are.
_ABOUT_THE_EXAMPLE = re.compile(
    r"(.*_)?(id|idx|uuid|hash|url|meta|metadata|info|license|tags?|category|topic|subject|score|rating|moderation)"
    r"(_name|_type)?|title|task|header|annotations?|keywords|citation|exp|metamap_phrases|activity_label|cot_content"
)
_TAG_NAME = re.compile(
    r"(.*_)?(source|origin|dataset|domain|lang|language|author|model|generator|type|date|file|path)s?"
)
_CONTENT_NAME = re.compile(
    r"(.*_)?(schema|context|table|passage|document|evidence|hint|code|sentence|word|image|audio|video)s?_?\d*"
)
_EXPLANATION = re.compile(r"(.*_)?(reasoning|rationale|explanation|solution|thinking|thought|cot)s?")
_ID = re.compile(r"[\w.:/#@+=?&%~|-]+")
_LABEL = re.compile(r"[\w ,.:/#@+&'’-]*\w")
MAX_LABEL_WORDS = 3
MAX_TAG_CHARACTERS = 120
MAX_BOILERPLATE = 250  # Alpaca's prompt adds about 210 characters


def is_content(name: str, value: Any, read: list[str], is_question: bool) -> bool:
    """Whether a model might need the value. `read` has the texts of the row that are read."""
    words = normalize_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).split(".")
    # A question's explanation would give its answer away, and the reply has no room for it.
    if any(map(_ABOUT_THE_EXAMPLE.fullmatch, words)) or (is_question and _EXPLANATION.fullmatch(words[-1])):
        return False
    texts = [text.strip() for text in strings_in(value) if text.strip()]
    if not _CONTENT_NAME.fullmatch(words[-1]):
        texts = [text for text in texts if not _is_tag(text, bool(_TAG_NAME.fullmatch(words[-1])))]
    return not all(_is_copy(text, read) for text in texts)


def _is_tag(text: str, is_named_like_one: bool) -> bool:
    if is_named_like_one:  # `source` may also be a sentence to translate
        return (len(text) <= MAX_TAG_CHARACTERS and text[-1] not in ".?!。") or bool(_ID.fullmatch(text))
    if not text.isascii() and len(text) > 10 * MAX_LABEL_WORDS:  # some scripts have no spaces
        return False
    return bool(_ID.fullmatch(text) or (_LABEL.fullmatch(text) and len(text.split()) <= MAX_LABEL_WORDS))


def _is_copy(text: str, read: list[str]) -> bool:
    """Whether it is part of what is read, or that with a prompt's boilerplate around it."""
    text, *others = (" ".join(each.split()) for each in (text, *read) if each.strip())
    if any(text in other for other in others):
        return True
    # A passage may hold the answer, but not all the rest as well.
    quoted = [other for other in others if other in text]
    has_all = len(quoted) == len(others) or (bool(quoted) and quoted == others[:-1])
    return has_all and len(text) - sum(map(len, quoted)) <= MAX_BOILERPLATE + 40 * len(quoted[2:])


def check_columns(report: Report, data: ExampleArgs, examples: int) -> None:
    """Refuses named columns that no row has, marks that may be answers, and unread columns that are mostly content."""
    ignored = set(map(normalize_name, split_names(data.ignore_columns or [])))

    def is_ignored(name: str) -> bool:
        return any(normalize_name(name.rsplit(".", depth)[0]) in ignored for depth in range(name.count(".") + 1))

    for name, (count, first, _) in report.absent.items():
        if count >= examples:
            refuse_new_run(f"data.columns names {name!r}, which no example has. The first is {first}.")
    for name, (count, first, _) in report.marks.items():
        if not is_ignored(name) and name not in report.settled:
            refuse_new_run(
                f"{name!r} is false in {console.plural(count, 'example')}, first in {first}. That may mark a wrong "
                "reply, or be part of the task. Say which:",
                {
                    "To leave those examples out": f"--data.columns.train {shlex.quote(name)}",
                    "To train on all of them": "--data.columns.train ''",
                },
            )
    names = [name for name, (count, *_) in report.content.items() if 2 * count > report.unread.get(name, [0])[0]]
    names = [name for name in names if not is_ignored(name)]
    if names:
        already = split_names(data.ignore_columns or [])
        refuse_new_run(
            f"the model would never see the text in {', '.join(map(repr, names))}, first in "
            f"{report.content[names[0]][1]}. Say what it is for:",
            _ways_to_read(names, *report.place_for_text)
            | {"To leave it out": f"--data.ignore_columns {shlex.quote(','.join([*already, *names]))}"},
        )


def _ways_to_read(names: list[str], role: str, column: str) -> dict[str, str]:
    """`role` takes further text for the prompt, after the `column` that it has already."""
    if any("." in name for name in names) and role == "system":  # a key of each message
        return {}
    if role == "text":
        flags = f"--data.columns.instruction {shlex.quote(column)} --data.columns.output {shlex.quote(names[0])}"
        return {"To train on it as the reply": flags}
    columns = [*filter(None, [column]), *names]
    joined = r"\n\n".join(each if "{" in each else f"{{{each}}}" for each in columns) if columns[1:] else columns[0]
    ways = {"To show it in the prompt": f"--data.columns.{role} {shlex.quote(joined)}"}
    if role != "system" and len(names) == 1 and _EXPLANATION.fullmatch(normalize_name(names[0])):
        ways["To train on it as the reply's reasoning"] = f"--data.columns.reasoning {shlex.quote(names[0])}"
    return ways
