"""Turns a row of any schema into a `Conversation`."""

import json
import os
import re
from typing import Any

from args import ExampleArgs
from optimist.data.finetune import multiple_choice, schemas
from optimist.data.finetune.conversation import Conversation, Kind, Message, join_paragraphs, reply, request, strings_in
from optimist.data.finetune.layouts import vendors
from optimist.data.finetune.messages import MessageReader, are_messages, as_boolean
from optimist.data.finetune.multiple_choice import Options, Question
from optimist.data.finetune.report import Report
from optimist.data.finetune.row import Row
from optimist.data.finetune.schemas import SCHEMAS, Columns
from optimist.data.finetune.unread_columns import is_content
from optimist.data.readers.record import Record, normalize_name

# The arguments of `apply_chat_template` and the names that it sets, which a row must not replace.
_RESERVED_VARIABLES = {"self", "conversation", "conversations", "messages", "tools", "chat_template", "strftime_now"}
_RESERVED_VARIABLES |= {"add_generation_prompt", "continue_final_message", "tokenize", "return_assistant_tokens_mask"}
_PROMPT_ROLES = {"messages", "question", "instruction", "prompt", "text"}
_SAYS_WHETHER_TO_TRAIN = ("kto_tag", "train", "weight")
_NO = re.compile(r"\W*(no|false|0)\b", re.IGNORECASE)


class RowParser:
    """For the rows of one file. The first row sets the schema, and any row may have its optional columns.

    Attributes:
        answer_form: For multiple choice, how the file writes its answers.
    """

    def __init__(self, schema: str, columns: Columns, data: ExampleArgs, is_parquet: bool = False) -> None:
        self.schema = schema
        self.columns = columns
        self.data = data
        self.is_parquet = is_parquet
        self.answer_form: str = data.answer_form
        self._last: tuple[tuple[str, ...] | None, Columns] = None, {}

    def parse(self, record: Record, report: Report) -> Conversation:
        row = Row(record, report)
        names = schemas.column_names(record.fields)
        if names != self._last[0]:
            self._last = names, schemas.with_optional_roles(self.schema, self.columns, names, self.data)
        columns = self._last[1]
        if self.schema == "text":
            conversation = Conversation("text", (reply(row.text(columns["text"])),))
        elif self.schema == "choice":
            conversation = self._parse_question(row, columns).conversation()
        else:
            named = self.data.columns or {}
            reader = MessageReader(row, reads_reasoning=named.get("reasoning") != "", drops_nulls=self.is_parquet)
            conversation = _Dialogue(self.schema, row, columns, reader, named).read()
        self._report_unread(row, conversation, names, columns)
        report.columns.setdefault(SCHEMAS[self.schema].description, {}).update(row.roles(columns))
        return conversation

    def _report_unread(self, row: Row, conversation: Conversation, names: tuple[str, ...], columns: Columns) -> None:
        unread = [(name, value) for name, value in row.unread() if value not in (None, "", [], {})]
        if not unread:
            return
        # Whoever names the prompt's column has looked at the others.
        is_chosen = not _PROMPT_ROLES.isdisjoint(schemas.named_columns(self.data))
        declined = schemas.declined_columns(names, self.data)
        read = [*conversation.texts(), *conversation.options]
        for name, value in unread:
            may_matter = not (is_chosen or name in declined)
            row.report.add_unread(
                name, row.record.where, may_matter and is_content(name, value, read, self.schema == "choice")
            )
        role: str = next(
            role for role in ("messages", "prompt", "instruction", "question", "text", "chosen") if role in columns
        )
        if role in ("instruction", "question"):
            role = "input"
        elif conversation.kind in ("chat", "continuation"):
            role = "system"
        row.report.place_for_text = role, columns.get(role, "")

    def read_answer(self, row: Row) -> tuple[str | None, Options]:
        column = self.columns["options"]
        if isinstance(column, list):
            options = multiple_choice.read_options(row, [row.value(str(name)) for name in column], "the options")
            options = options._replace(labels=schemas.option_labels(column))
        else:
            options = multiple_choice.read_options(row, row.parsed(row.value(column)), column)
        return multiple_choice.read_answer(row, self.columns["answer"], options), options

    def _parse_question(self, row: Row, columns: Columns) -> Question:
        answer, options = self.read_answer(row)
        passage = row.text(columns["input"], required=False).strip() if "input" in columns else ""
        question = join_paragraphs(passage, row.text(columns["question"]).strip())
        index = None if answer is None else multiple_choice.FORMS[self.answer_form](answer, options)
        return Question(question, options.texts, index)


class _Dialogue:
    """One row of a schema that has a prompt and a reply."""

    def __init__(self, schema: str, row: Row, columns: Columns, reader: MessageReader, named: Columns) -> None:
        self.schema = schema
        self.row = row
        self.columns = columns
        self.reader = reader
        self.named = named
        self.kind: Kind = "completion"

    def read(self) -> Conversation:
        turns = self._prompt()
        chosen: list[Message] = []
        rejected: list[Message] = []
        if self.schema == "preference":
            turns, chosen, rejected = self._pair(turns)
            turns += chosen
        elif self.schema != "chat":
            turns = _untrained(turns) + self._reply("output" if self.schema == "instruction" else "completion")
        elif "completion" in self.columns and not (turns and turns[-1].role == "assistant"):
            turns += self._reply("completion")

        # A chat's own system message stays first.
        own = turns[:1] if turns and turns[0].role == "system" else []
        system = self._system()
        opening = [Message("system", (system,))] if system and system not in [each.content for each in own] else []
        history = self.reader.read(self.columns["history"], required=False) if self._is_list("history") else []
        history = _untrained(history) if self.schema == "preference" else history
        messages = [*opening, *own, *history, *turns[len(own) :]]
        is_wrong = self._is_marked_wrong(messages)
        if is_wrong:
            messages = _untrained(messages)
        tools = self.reader.read_tools(self.columns["tools"]) if self._is_list("tools") else ()
        if tools and _lists_tools(messages, tools):
            tools = ()
        has_wrong_reply = is_wrong or self.reader.has_wrong_reply
        return Conversation(
            self.kind, tuple(messages), tools, self._variables(), (), tuple(rejected), has_wrong_reply, len(chosen)
        )

    def _text(self, role: str) -> str:
        is_required = role in SCHEMAS[self.schema].required
        as_json = role in self.named and not is_required
        return self.row.text(self.columns[role], is_required, as_json) if role in self.columns else ""

    def _system(self) -> str:
        value = self.row.parsed(self.row.peek(self.columns["system"])) if "system" in self.columns else None
        text = vendors.system_text(value) if isinstance(value, dict | list) else None
        if text is None:
            return self._text("system")
        self.row.value(self.columns["system"])
        return text

    def _is_list(self, role: str) -> bool:
        """Prose or a number in a column that only has the role's usual name is left unread."""
        if role not in self.columns:
            return False
        value = self.row.peek(self.columns[role])
        return role in self.named or isinstance(value, list | dict) or str(value).lstrip().startswith(("[", "{"))

    def _messages(self, role: str) -> list[Message] | None:
        """None if the column holds text."""
        value = self.row.peek(self.columns[role])
        if isinstance(value, str) and role in ("instruction", "output"):  # there, JSON is what is asked or answered
            return None
        if isinstance(value, str) and role == "prompt" and not value.lstrip().startswith("["):
            return None
        if role != "messages" and not are_messages(self.row.parsed(value)):
            return None
        self.kind = "chat"
        return self.reader.read(self.columns[role])

    def _prompt(self) -> list[Message]:
        role = next((role for role in ("messages", "prompt", "instruction") if role in self.columns), None)
        if role is None:
            return []
        messages = self._messages(role)
        if messages is not None:
            return messages
        self.kind = "completion" if role == "prompt" else "instruction"
        return [request(self._text(role), self._text("input"))]

    def _reply(self, role: str) -> list[Message]:
        # After a prompt of plain text, a string is the reply itself, even if it looks like a message.
        is_text = self.kind != "chat" and role == "completion" and isinstance(self.row.peek(self.columns[role]), str)
        messages = None if is_text else self._messages(role)
        if messages is not None:
            return messages
        return [reply(self._text(role))._replace(reasoning=self._text("reasoning"))]

    def _pair(self, prompt: list[Message]) -> tuple[list[Message], list[Message], list[Message]]:
        """The prompt, the chosen turns and the rejected ones. Both sides may repeat the prompt."""
        chosen, rejected = self._reply("chosen"), self._reply("rejected")
        if not prompt and self.kind != "chat":
            self.kind = "continuation"
            texts = [chosen[0].content, rejected[0].content]
            shared = os.path.commonprefix(texts)
            end = len(shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip())
            return [request(shared[:end])], [reply(texts[0][end:])], [reply(texts[1][end:])]
        asked = "" if self.kind == "chat" else prompt[-1].content
        if asked.strip() and all(side[0].content.startswith(asked) for side in (chosen, rejected)):  # whole texts
            chosen, rejected = ([reply(side[0].content.removeprefix(asked))] for side in (chosen, rejected))
        if (
            prompt
            and prompt[-1].role == "assistant"
            and prompt[-1].content in (chosen[-1].content, rejected[-1].content)
        ):
            prompt = prompt[:-1]
        said, given = (
            [(message.role, " ".join(message.content.split())) for message in side if message.role != "system"]
            for side in (chosen, prompt)
        )
        repeats = given == said[: len(given)] or (len(given) == 1 and given[0] in said)
        if (
            not repeats and len(given) == 1 and [turn[0] for turn in given + said[:1]] == ["user", "user"]
        ):  # as in TRL, the sides' own counts
            self.row.report.note("took the prompt from the sides in {} where the two differ", self.row.record.where)
            repeats = True
        if repeats:
            prompt = [message for message in prompt if message.role == "system" and message not in chosen]
        shared_turns = 0
        while shared_turns < min(len(chosen), len(rejected)) - 1 and chosen[shared_turns] == rejected[shared_turns]:
            shared_turns += 1
        return _untrained(prompt + chosen[:shared_turns]), chosen[shared_turns:], rejected[shared_turns:]

    def _is_marked_wrong(self, messages: list[Message]) -> bool:
        """Where the layout does not say that the column is such a mark, a new run must be told."""
        column = self.columns.get("train")
        value = None if column is None else self.row.peek(column)
        if column is None or value in (None, ""):
            return False
        flag, name = as_boolean(value), normalize_name(column)
        report, where = self.row.report, self.row.record.where
        if flag is None:
            if "train" in self.named or name == "kto_tag":
                raise self.row.error(f"{column!r} is {str(value)[:40]!r}, but must be true or false, or 1 or 0.")
            report.settled[column] = None
            return False
        if "train" not in self.named and name not in _SAYS_WHETHER_TO_TRAIN:
            is_mark = name != "label" or str(value).lower() in ("true", "false")  # 0 may be a class
            is_kto = name == "label" and is_mark and self.schema in ("completion", "chat")
            if not flag and is_kto and not (messages and _NO.match(messages[-1].content)):
                report.settled[column] = None  # so the label is not just the answer to a yes-or-no question
            elif not flag:
                report.add_mark(column, where)
            if not is_mark:
                return False
        self.row.value(column)
        return not flag

    def _variables(self) -> dict[str, Any] | None:
        column = self.columns.get("chat_template_kwargs")
        variables = column and self.row.parsed(self.row.value(column, required=False))
        if not variables:
            return None
        if not isinstance(variables, dict) or variables.keys() & _RESERVED_VARIABLES:
            raise self.row.error(f"{column!r} must map a template's own variables to values, as enable_thinking is.")
        return {str(name): value for name, value in variables.items() if value is not None}


def _lists_tools(messages: list[Message], tools: tuple[dict[str, Any], ...]) -> bool:
    """Whether the system message spells out their definitions, as Hermes' does. A template would list them again."""
    if not messages or messages[0].role != "system":
        return False
    text = messages[0].content
    words = (word for tool in tools for word in strings_in(tool.get("function", tool), with_keys=True))
    return all(word in text or json.dumps(word)[1:-1] in text or repr(word)[1:-1] in text for word in words)


def _untrained(messages: list[Message]) -> list[Message]:
    return [message._replace(trained=False) for message in messages]
