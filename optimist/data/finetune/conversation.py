"""The one record that every schema of finetuning data becomes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

Role = Literal["system", "developer", "user", "assistant", "tool"]
Kind = Literal["chat", "choice", "instruction", "completion", "continuation", "text"]


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""
    arguments_json: str = ""
    """The arguments as the row had them, if that was a string of JSON."""


class Message(NamedTuple):
    """One turn.

    Attributes:
        parts: The content's parts. Most messages have one.
        input: The material that a request refers to, which some prompt styles set apart.
        trained: Whether the turn is a target. Only the assistant's can be.
    """

    role: Role
    parts: tuple[str, ...]
    input: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    trained: bool = False

    @property
    def content(self) -> str:
        return join_paragraphs("".join(self.parts), self.input)

    @property
    def is_empty(self) -> bool:
        return not (self.content.strip() or self.reasoning.strip() or self.tool_calls)


class Conversation(NamedTuple):
    """One example. Plain text is a reply to nothing.

    Attributes:
        kind: Selects the prompt style. A continuation's prompt is only the start of a text.
        tools: The definitions of the tools, as JSON schemas.
        template_variables: For the chat template, such as `enable_thinking`.
        options: For multiple choice, each reply that could follow the prompt.
        rejected: For a preference pair, the turns that were rejected in favor of the trained ones.
        has_wrong_reply: Whether the data marks a reply as not to be learned.
        chosen_turns: For a preference pair, how many of the last messages `rejected` is the alternative to.
        is_templated: Whether its text already has the model's markers, and so is used as it is.
    """

    kind: Kind
    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...] = ()
    template_variables: Mapping[str, Any] | None = None
    options: tuple[str, ...] = ()
    rejected: tuple[Message, ...] = ()
    has_wrong_reply: bool = False
    chosen_turns: int = 0
    is_templated: bool = False

    def texts(self) -> list[str]:
        """Those of its turns, in order."""
        turns = ((*turn.parts, turn.input, turn.reasoning) for turn in (*self.messages, *self.rejected))
        return [text for texts in turns for text in texts if text]


class Segment(NamedTuple):
    """A stretch of rendered text."""

    text: str
    is_reply: bool
    starts_with_content: bool = True
    """False for a reply whose first characters are the template's."""


def request(text: str, input: str = "") -> Message:
    return Message("user", (text,), input)


def reply(text: str) -> Message:
    return Message("assistant", (text,), trained=True)


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def strings_in(value: Any, with_keys: bool = False) -> Iterator[str]:
    """At any depth of lists, tuples and dicts."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in([*value.items()] if with_keys else [*value.values()], with_keys)
    elif isinstance(value, list | tuple):
        for each in value:
            if each:
                yield from (each,) if type(each) is str else strings_in(each, with_keys)


def map_strings(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {map_strings(key, function): map_strings(each, function) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map_strings(each, function) for each in value)
    return value
