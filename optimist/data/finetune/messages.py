"""Reads messages and tool definitions, in OpenAI's, TRL's and ShareGPT's spellings. Every key is read or reported."""

import json
from collections.abc import Iterator
from typing import Any

from optimist.data.finetune.conversation import Message, Role, ToolCall, reply, request
from optimist.data.finetune.layouts import vendors
from optimist.data.finetune.row import Row
from optimist.data.readers.record import format_names, normalize_name

MAX_MESSAGES = 2000

_ROLES: dict[str, Role] = {"system": "system", "developer": "developer"}
_ROLES |= dict.fromkeys(("user", "human", "prompter"), "user")
_ROLES |= dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant")
_ROLES |= dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool")
_CALLING_ROLES = ("function_call", "tool_call")  # the assistant's, with the call as its content
ROLE_KEYS = ("role", "from", "speaker")
TEXT_KEYS = ("content", "value", "text")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_TRAINED_KEYS = ("weight", "train", "training", "trainable", "loss_mask", "loss_weight")
_TRAINED_KEYS_IF_BOOLEAN = {"label": True, "loss": True, "correct": True, "masked": False, "mask": False}
_PAIR_KEYS: dict[str, Role] = _ROLES | dict.fromkeys(("input", "prompt", "question", "query", "instruction"), "user")
_PAIR_KEYS |= dict.fromkeys(("output", "response", "answer"), "assistant")
_BOOLEANS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False, "-1": False}
_BOOLEANS |= {"yes": True, "no": False}


def is_message(value: Any) -> bool:
    names = {normalize_name(str(key)) for key in value} if isinstance(value, dict) else set()
    return bool(names.intersection(ROLE_KEYS) and names.intersection((*TEXT_KEYS, "tool_calls", "parts")))


def role_of(message: dict[str, Any]) -> Role | None:
    speaker = next((value for key, value in message.items() if normalize_name(str(key)) in ROLE_KEYS), "")
    name = normalize_name(str(speaker))
    return "assistant" if name in _CALLING_ROLES else _ROLES.get(name)


def are_messages(value: Any) -> bool:
    return is_message(value[0] if isinstance(value, list) and value else value)


def as_boolean(value: Any) -> bool | None:
    return _BOOLEANS.get(str(value).strip().lower())


class _Keys:
    """An object from which keys are taken. Those that are left at the end are reported."""

    def __init__(self, fields: Any, name: str, row: Row) -> None:
        if not isinstance(fields, dict):
            raise row.error(f"{name} must be an object, not of type {type(fields).__name__}.")
        self.name = name
        self.row = row
        present = [(key, value) for key, value in fields.items() if value is not None]
        self.left = {normalize_name(str(key)): (key, value) for key, value in present}
        if len(self.left) < len(present):
            raise row.error(f"{name} spells one key in two ways, among {format_names(map(str, fields))}.")

    def take(self, *names: str) -> Any:
        """The first of them that is not empty. Others that repeat it count as read."""
        found = None
        for name in names:
            if name in self.left and (found in (None, "") or self.left[name][1] in (found, "")):
                value = self.left.pop(name)[1]
                found = value if found in (None, "") else found
        return found

    def text(self, *names: str) -> str:
        return self.row.record.as_text(self.take(*names), names[0] if names else "")

    def peek(self, name: str) -> Any:
        return self.left[name][1] if name in self.left else None

    def report_unread(self) -> None:
        for key, value in self.left.values():
            self.row.leave_unread(f"{self.name}.{key}", value)


class MessageReader:
    """Reads one row's columns of messages.

    Attributes:
        drops_nulls: For Parquet, where each object has the keys of all others in its column, set to null.
        has_wrong_reply: Whether any reply so far was marked as not to be learned.
    """

    def __init__(self, row: Row, reads_reasoning: bool, drops_nulls: bool) -> None:
        self.row = row
        self.reads_reasoning = reads_reasoning
        self.drops_nulls = drops_nulls
        self.has_wrong_reply = False

    def read(self, column: str, required: bool = True) -> list[Message]:
        value = self.row.parsed(self.row.value(column, required))
        if isinstance(value, dict):  # one message, or a list for each key
            is_by_key = all(
                isinstance(each, list) and len(each) == len(next(iter(value.values()))) for each in value.values()
            )
            value = (
                [dict(zip(value, each, strict=True)) for each in zip(*value.values(), strict=True)]
                if is_by_key
                else [value]
            )
        if not isinstance(value, list | tuple):
            if not required and not self.row.record.as_text(value, column).strip():
                return []
            raise self._not_messages(column)
        if len(value) > MAX_MESSAGES:
            raise self.row.error(f"a chat may have {MAX_MESSAGES:,} messages, and this has {len(value):,}. Split it.")
        if all(
            isinstance(entry, list | tuple) and len(entry) == 2 and str(entry[0]).lower() in _ROLES for entry in value
        ):
            value = [{"role": role, "content": content} for role, content in value]
        messages: list[Message] = []
        for message in (message for entry in value for message in self._read_entry(entry, column)):
            last = messages[-1] if messages else None
            if (
                last
                and last.tool_calls
                and message == last._replace(parts=("",), reasoning="", tool_calls=message.tool_calls)
            ):
                messages[-1] = last._replace(tool_calls=last.tool_calls + message.tool_calls)  # parallel calls
            else:
                messages.append(message)
        return messages

    def read_tools(self, column: str) -> tuple[dict[str, Any], ...]:
        value = self.row.parsed(self.row.value(column, required=False))
        if not isinstance(value, list | dict) and not self.row.record.as_text(value, column).strip():
            return ()
        tools = [self.row.parsed(tool) for tool in (value if isinstance(value, list) else [value])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise self.row.error(
                f"{column!r} must be a list of JSON schemas, or that as a string. "
                "To leave the column out, set --data.columns.tools ''."
            )
        return tuple(each for tool in tools for each in vendors.as_openai_tools(self._cleaned(tool)))

    def _not_messages(self, column: str) -> Exception:
        return self.row.error(f'{column!r} must be a list of messages such as {{"role": "user", "content": "..."}}.')

    def _read_entry(self, entry: Any, column: str) -> Iterator[Message]:
        as_text = self.row.record.as_text
        if isinstance(entry, list | tuple) and len(entry) == 2:
            yield from (request(as_text(entry[0], column)), reply(as_text(entry[1], column)))
            return
        entry = self.row.parsed(entry)
        if not isinstance(entry, dict):
            raise self._not_messages(column)
        for message in vendors.as_openai_messages(entry):
            yield from self._read_object(_Keys(message, column, self.row), column)

    def _read_object(self, keys: _Keys, column: str) -> Iterator[Message]:
        speaker = keys.text(*ROLE_KEYS)
        if speaker:
            yield self._read_message(speaker, keys)
        else:  # as in {"user": ..., "assistant": ...}
            names = [name for name in keys.left if name in _PAIR_KEYS]
            if not names:
                raise self._not_messages(column)
            for name in sorted(names, key=lambda name: ("system", "user", _PAIR_KEYS[name]).index(_PAIR_KEYS[name])):
                is_trained = _PAIR_KEYS[name] == "assistant" and self._is_trained(keys, "assistant")
                yield Message(_PAIR_KEYS[name], (keys.text(name),), trained=is_trained)
        keys.report_unread()

    def _read_message(self, speaker: str, keys: _Keys) -> Message:
        name = normalize_name(speaker)
        is_call = name in _CALLING_ROLES
        role = "assistant" if is_call else _ROLES.get(name)
        if role is None:
            raise self.row.error(f"the role {speaker[:40]!r} is not one of {', '.join(_ROLES)}.")
        content = keys.take(*TEXT_KEYS)
        calls = None
        if is_call:
            content, calls = None, content
        elif role == "assistant":
            calls = keys.take("tool_calls", "function_call")
        parts, reasoning = self._read_content(content, role, keys.name)
        if role == "assistant" and self.reads_reasoning and not reasoning:
            reasoning = keys.text(*(name for name in _REASONING_KEYS if isinstance(keys.peek(name), str)))
        return Message(
            role,
            parts,
            reasoning=reasoning,
            tool_calls=self._read_calls(calls, f"{keys.name}.tool_calls") if calls else (),
            tool_call_id=keys.text("tool_call_id") if role == "tool" else "",
            name=keys.text("name"),
            trained=self._is_trained(keys, role),
        )

    def _read_content(self, content: Any, role: Role, column: str) -> tuple[tuple[str, ...], str]:
        """The parts of text, and any reasoning among the parts."""
        entries = content if isinstance(content, list) else [content]
        are_parts = entries and all(isinstance(entry, dict) and entry.get("type") == "text" for entry in entries)
        if role == "tool" and not (isinstance(content, str | None) or are_parts):
            return (json.dumps(self._cleaned(content), ensure_ascii=False, default=str),), ""
        parts, reasoning = [], []
        for entry in entries:
            if not isinstance(entry, dict):
                parts.append(self.row.record.as_text(entry, "content"))
                continue
            keys = _Keys(entry, f"{column}.content", self.row)
            kind = keys.text("type") or "text"
            if kind in ("text", "input_text", "output_text") and (keys.left.keys() & TEXT_KEYS or "type" in entry):
                parts.append(keys.text(*reversed(TEXT_KEYS)))
            elif kind not in _REASONING_KEYS or role != "assistant":
                raise self.row.error(f"a message has a part of type {kind[:40]!r}, or without text. Only text is read.")
            elif self.reads_reasoning:
                reasoning.append(keys.text(*_REASONING_KEYS, *TEXT_KEYS))
            keys.report_unread()
        return tuple(parts) or ("",), "".join(reasoning)

    def _read_calls(self, value: Any, name: str) -> tuple[ToolCall, ...]:
        value = self.row.parsed(value)
        calls = []
        for entry in value if isinstance(value, list) else [value]:
            outer = _Keys(self.row.parsed(entry), name, self.row)
            function = (
                _Keys(outer.take("function"), f"{name}.function", self.row) if "function" in outer.left else outer
            )
            outer.take("type")
            outer.take("index")
            given = function.take("arguments", "parameters", "args")
            arguments = self.row.parsed(given or {})
            called = function.text("name")
            if not called or not isinstance(arguments, dict):
                raise self.row.error("a tool call needs a name, and arguments that are an object or a string of JSON.")
            if isinstance(given, str):
                calls.append(ToolCall(called, arguments, outer.text("id"), given))
            else:
                calls.append(ToolCall(called, self._cleaned(arguments), outer.text("id")))
            function.report_unread()
            outer.report_unread()
        return tuple(calls)

    def _is_trained(self, keys: _Keys, role: Role) -> bool:
        flags = []
        for name in keys.left.keys() & _TRAINED_KEYS:
            value = keys.take(name)
            flag = as_boolean(value)
            if flag is None:
                if not (isinstance(value, int | float) and value > 0):
                    raise self.row.error(
                        f"a message's {name} is {str(value)[:40]}, but must be 0 or 1, or true or false."
                    )
                if role == "assistant":
                    self.row.report.refuse(
                        f"a reply's {name} is neither 0 nor 1 in {{}} | A reply is trained on or not, so make it "
                        "one of those. To weight whole files, give data.path a list of {path, weight}.",
                        self.row.record.where,
                    )
            flags.append(flag is not False)
        for name, meaning in _TRAINED_KEYS_IF_BOOLEAN.items():
            if isinstance(keys.peek(name), bool):
                flags.append(keys.take(name) == meaning)
        if role != "assistant":
            if any(flags):
                self.row.report.note(
                    "only the assistant's turns are targets in {} with others marked too", self.row.record.where
                )
            return False
        if not all(flags):
            self.has_wrong_reply = True
        return all(flags)

    def _cleaned(self, value: Any) -> Any:
        if self.drops_nulls and isinstance(value, dict):
            return {key: self._cleaned(each) for key, each in value.items() if each is not None}
        return [self._cleaned(each) for each in value] if self.drops_nulls and isinstance(value, list) else value
