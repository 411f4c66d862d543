"""Tables with one message in each row, as chats. OASST's are trees, and others name each row's conversation."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from optimist.data.finetune.messages import MAX_MESSAGES, ROLE_KEYS, TEXT_KEYS, as_boolean, is_message, role_of
from optimist.data.readers.record import Record, find_column, normalize_name

_IDS = ("message_id", "id")
_PARENTS = ("parent_id", "parent_message_id", "parent")
_CONVERSATIONS = tuple(f"{name}_id" for name in ("conversation", "conv", "chat", "dialogue", "dialog", "thread"))
_CONVERSATIONS += ("session_id", "message_tree_id")
_POSITIONS = ("turn", "turn_id", "turn_index", "turn_number", "position", "order", "message_index", "timestamp")
_OF_A_MESSAGE = {*ROLE_KEYS, *TEXT_KEYS, "name", "tool_calls", "tool_call_id", "reasoning_content", "weight", "train"}


def is_table_of_messages(fields: dict[str, Any]) -> bool:
    return (role_of(fields) is not None and is_message(fields)) or _is_tree(fields)


def has_table_columns(names: Iterable[str]) -> bool:
    fields = dict.fromkeys(names)
    return is_message(fields) and bool(_column(fields, (*_PARENTS, *_CONVERSATIONS)))


def join_messages(records: Iterator[Record]) -> Iterator[Record]:
    """It holds the whole table, whose rows may be in any order."""
    flat = (row for record in records for row in _flattened(record))
    rows = [Record(row.where, {normalize_name(name): value for name, value in row.fields.items()}) for row in flat]
    names = {name for row in rows for name in row.fields}
    own, parent, conversation = (_column(names, aliases) for aliases in (_IDS, _PARENTS, _CONVERSATIONS))
    if own and parent:
        return _from_trees(rows, own, parent)
    if conversation:
        return _from_conversations(rows, conversation, _column(names, _POSITIONS))
    raise rows[0].error(
        "each row is one message, and no column says which chat it belongs to. Add conversation_id, or message_id "
        "and parent_id. To train on each row as plain text, give --data.shape text"
    )


def _from_conversations(rows: list[Record], conversation: str, position: str | None) -> Iterator[Record]:
    chats = defaultdict(list)
    for row in rows:
        chats[_key(row.value(conversation))].append(row)
    for chat in chats.values():
        if position:
            chat.sort(key=lambda row: _number(row.fields.get(position)))
        yield Record(chat[0].where, {"messages": list(map(_message, chat))})


def _from_trees(rows: list[Record], own: str, parent: str) -> Iterator[Record]:
    """A chat for each branch. Of the replies to one message only the best ranked is learned, and each just once."""
    ids = {_key(row.value(own)) for row in rows}
    if len(ids) < len(rows):
        raise rows[0].error(f"{own!r} must differ in every row of a table of messages.")
    children = defaultdict(list)
    for row in rows:
        above = _key(row.fields.get(parent))
        if above and above not in ids:
            raise row.error(f"its {parent} is {above[:40]!r}, which no row of this file has as its {own}.")
        if not _is_withdrawn(row.fields):
            children[above].append(row)

    path: list[tuple[Record, bool]] = []  # from a root, each with whether it is yet to be learned
    pending = [(row, 0, False) for row in reversed(children[""])]
    while pending:
        row, depth, is_best = pending.pop()
        if depth > MAX_MESSAGES:
            raise row.error(f"a chat may have {MAX_MESSAGES:,} messages, and this one has more. Split it.")
        path[depth:] = [(row, is_best and role_of(row.fields) == "assistant")]
        below = children[_key(row.value(own))]
        best = min((_number(each.fields.get("rank")) for each in below), default=0)
        pending += [(each, depth + 1, _number(each.fields.get("rank")) == best) for each in reversed(below)]
        last = None if below else max((index for index, (_, is_new) in enumerate(path) if is_new), default=None)
        if last is not None:
            messages = [_message(each) | ({} if is_new else {"train": False}) for each, is_new in path[: last + 1]]
            yield Record(path[last][0].where, {"messages": messages})
            path = [(each, False) for each, _ in path]


def _flattened(record: Record) -> Iterator[Record]:
    """OASST also distributes whole trees, in which each message has its `replies`."""
    if not _is_tree(record.fields):
        yield record
        return
    pending = [(record.fields["prompt"], None)]
    while pending:
        message, parent = pending.pop()
        yield Record(record.where, message | {"parent_id": parent})
        pending += [(reply, message.get("message_id")) for reply in reversed(message.get("replies") or ())]


def _is_tree(fields: dict[str, Any]) -> bool:
    root = fields.get("prompt")
    return isinstance(root, dict) and {"message_id", "replies"} <= root.keys()


def _is_withdrawn(fields: dict[str, Any]) -> bool:
    return as_boolean(fields.get("deleted")) is True or as_boolean(fields.get("review_result")) is False


def _message(row: Record) -> dict[str, Any]:
    return {name: value for name, value in row.fields.items() if name in _OF_A_MESSAGE and value != ""}


def _column(names: Iterable[str], aliases: Iterable[str]) -> str | None:
    return next(filter(None, (find_column(names, alias) for alias in aliases)), None)


def _key(value: Any) -> str:
    """pandas writes whole numbers as 1.0 in a column that has gaps."""
    return "" if value is None or value != value else str(value).removesuffix(".0")


def _number(value: Any) -> tuple[float, str]:
    """For sorting. Text, such as a time, comes after numbers."""
    try:
        return float(_key(value)), ""
    except ValueError:
        return float("inf"), _key(value)
