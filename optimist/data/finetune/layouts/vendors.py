"""Messages, system prompts and tools in Anthropic's, Gemini's, Bedrock's and LlamaFactory's forms, as OpenAI's.

Each of them puts calls, results and reasoning among a message's parts. Keys that are not taken here are passed on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Fields = dict[str, Any]


class Part(NamedTuple):
    """A part of a message's content, or a call or a result, which OpenAI keeps apart from that."""

    place: str
    value: Any


def as_openai_messages(message: Fields) -> list[Fields]:
    """One for each tool's result in it, and one for the rest."""
    key = "parts" if message.get("parts") is not None else "content"
    if not isinstance(message.get(key), list) or not all(isinstance(part, dict) for part in message[key]):
        return [message | {"content": message[key], "parts": None} if key == "parts" else message]
    parts = [_read_part(_present(part)) for part in message[key]]
    content, calls, results = ([value for place, value in parts if place == name] for name in _PLACES)
    rest = message | {key: None, "content": content}
    if key == "parts" and not message.get("role"):  # Gemini's default
        rest["role"] = "user"
    if calls:
        rest["tool_calls"] = [*(message.get("tool_calls") or ()), *calls]
    return results if results and not (content or calls) else [*results, rest]


def system_text(value: Any) -> str | None:
    """From a list of text parts, or a message that has them. None for anything else."""
    if isinstance(value, dict):
        value = value.get("parts") or value.get("content") or [value]
    if not isinstance(value, list):
        return value if isinstance(value, str) else None
    # Bedrock marks where its cache ends with a part of its own.
    parts = [part for part in value if not (isinstance(part, dict) and part.get("cachePoint"))]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return "\n\n".join(texts) if all(isinstance(text, str) for text in texts) else None  # type: ignore[arg-type]


def as_openai_tools(tool: Fields) -> list[Fields]:
    """One of Gemini's holds several."""
    inner = _first(tool, "functionDeclarations", "function_declarations")
    if isinstance(inner, list) and all(isinstance(each, dict) for each in inner) and "name" not in tool:
        return [_wrapped(function) for each in inner for function in as_openai_tools(each)]
    tool = tool["toolSpec"] if isinstance(tool.get("toolSpec"), dict) else tool
    schema = _first(tool, "input_schema", "inputSchema")
    if not isinstance(schema, dict):
        return [tool]
    named = {key: tool[key] for key in ("name", "description") if key in tool}
    return [_wrapped(named | {"parameters": schema.get("json", schema)})]


def _read_part(part: Fields) -> Part:
    """Anthropic and LlamaFactory name a part's kind in `type`. The others name it by its key."""
    if isinstance(part.get("type"), str) and part["type"] in _BY_TYPE:
        return _BY_TYPE[part["type"]](part)
    for key, read in _BY_KEY.items():
        if isinstance(part.get(key), dict):
            return read(part[key])
    if part.get("thought") is True:
        return _reasoning(part.get("text"))
    return Part("content", {key: value for key, value in part.items() if key not in _ABOUT_THE_API})


def _call(part: Fields) -> Part:
    if "value" in part:  # LlamaFactory's, as a string of JSON
        return Part("call", part["value"])
    function = {"name": part.get("name"), "arguments": _first(part, "input", "args", "arguments")}
    return Part("call", {"id": _first(part, "id", "toolUseId"), "function": function})


def _result(part: Fields) -> Part:
    content = _first(part, "content", "response", "value")
    if isinstance(content, list) and all(isinstance(each, dict) for each in content):
        entries = list(map(_present, content))
        if all("text" in entry for entry in entries):
            content = [{"type": "text", "text": entry["text"]} for entry in entries]
        elif len(entries) == 1 and "json" in entries[0]:
            content = entries[0]["json"]
        elif any(entry.get("type") in ("image", "document") or "image" in entry for entry in entries):
            return Part("content", {"type": "image"})  # which is refused
    call_id = _first(part, "tool_use_id", "toolUseId", "id")
    return Part("result", {"role": "tool", "content": content, "tool_call_id": call_id, "name": part.get("name")})


def _reasoning(text: Any) -> Part:
    return Part("content", {"type": "reasoning", "text": text})


def _nothing(_: Fields) -> Part:
    return Part("", None)


def _wrapped(function: Fields) -> Fields:
    return function if "function" in function else {"type": "function", "function": function}


def _first(fields: Fields, *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _present(fields: Fields) -> Fields:
    """In Parquet, each part has the keys of all others."""
    return {key: value for key, value in fields.items() if value is not None}


_PLACES = ("content", "call", "result")
_ABOUT_THE_API = ("cache_control", "signature", "thought", "thoughtSignature", "thought_signature", "citations")
_BY_TYPE: dict[str, Callable[[Fields], Part]] = {
    **dict.fromkeys(("tool_use", "tool_call"), _call),
    "tool_result": _result,
    "redacted_thinking": _nothing,  # it is encrypted
}
_BY_KEY: dict[str, Callable[[Fields], Part]] = {
    **dict.fromkeys(("toolUse", "functionCall", "function_call"), _call),
    **dict.fromkeys(("toolResult", "functionResponse", "function_response"), _result),
    "reasoningContent": lambda part: _reasoning((part.get("reasoningText") or {}).get("text")),
    "cachePoint": _nothing,
}
