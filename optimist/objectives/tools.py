"""The functions that a model may call in an episode. Its text only selects one of them, with arguments in JSON."""

import asyncio
import inspect
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from args import UsageError
from optim import plugins
from optimist.data.finetune.conversation import Conversation, Message, ToolCall, request
from optimist.data.finetune.prompts import PromptRow
from optimist.data.finetune.segment_ids import encode_prompt
from optimist.data.finetune.templates import PromptTemplate
from optimist.errors import one_line

LONGEST_RESULT = 1 << 16  # characters
_MARK = "OptimistCalled"
_OPENING_TAG = re.compile(r"[<\[][\w|]+[>\]]$")


def load_function(option: str, reference: str) -> Callable[..., Any]:
    try:
        function = plugins.load(reference)
    except ValueError as error:
        raise UsageError(f"{option}: {error}.", option) from error
    if not callable(function):
        raise UsageError(f"{option}: {reference} is not a function.", option)
    return function


def awaited(values: Sequence[Any]) -> list[Any]:
    """Awaits those that are awaitable, all at once. An exception takes the place of its result."""

    async def result_of(value: Awaitable | Any) -> Any:
        return await value if inspect.isawaitable(value) else value

    async def gather() -> list[Any]:
        return await asyncio.gather(*map(result_of, values), return_exceptions=True)

    if not any(map(inspect.isawaitable, values)):
        return list(values)
    with ThreadPoolExecutor(1) as pool:  # a notebook's thread has a loop already
        return pool.submit(asyncio.run, gather()).result()


class Tools:
    """For a chat template that writes a call as a JSON object with a name and its arguments, as most do."""

    def __init__(self, references: Sequence[str]) -> None:
        from transformers.utils import get_json_schema

        self.functions, self.definitions = {}, []
        for reference in references:
            function = load_function("objective.tools", reference)
            try:
                self.definitions.append(get_json_schema(function))
            except Exception as error:  # transformers has several kinds
                problem = f"{reference} needs type hints, and a docstring with an Args section"
                raise UsageError(f"objective.tools: {problem}. {one_line(error)}", "objective.tools") from error
            self.functions[self.definitions[-1]["function"]["name"]] = function

    def check_template(self, template: PromptTemplate) -> None:
        name = next(iter(self.functions))
        text = self._rendered(template, [{"role": "tool", "name": name, "content": f"{_MARK}Result"}])
        if not (f"{_MARK}Result" in text and {"name": name, "arguments": {"text": _MARK}} in self.parse(text)[1]):
            raise UsageError(
                "objective.tools needs a chat template that shows a call as JSON, and its result. This one does not. "
                "Teach the model another, with --data.chat_template chatml.",
                "objective.tools",
            )

    def parse(self, text: str) -> tuple[str, list[dict[str, Any]]]:
        """What a reply says before its first call, and its calls."""
        content, end = text, 0
        calls: list[dict[str, Any]] = []
        for start in (match.start() for match in re.finditer(r"\{", text)):
            with suppress(ValueError, RecursionError):
                found, stop = json.JSONDecoder().raw_decode(text, start) if start >= end else ({}, end)
                arguments = found.get("arguments", found.get("parameters"))
                if isinstance(found.get("name"), str) and isinstance(arguments, dict):
                    content = content if calls else _OPENING_TAG.sub("", text[:start].rstrip("[ \n")).rstrip()
                    calls.append({"name": found["name"], "arguments": arguments})
                    end = stop
        return content, calls

    def run(self, call: dict[str, Any]) -> dict[str, Any]:
        """The message with its result, or with its error."""
        name = call["name"]
        try:
            if name not in self.functions:
                raise ValueError(f"there is no tool {name}")
            (result,) = awaited([self.functions[name](**call["arguments"])])
        except Exception as error:
            result = error
        text = one_line(result) if isinstance(result, Exception) else result
        text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False, default=str)
        return {"role": "tool", "name": _encodable(name), "content": _encodable(text[:LONGEST_RESULT])}

    def context_ids(self, row: PromptRow, results: list[dict[str, Any]]) -> list[int]:
        """What the template puts between the token that ends a call, and the next reply."""
        assert row.template is not None
        after_call = self._rendered(row.template, results).partition(_MARK)[2]
        return encode_prompt(row.template, after_call.partition(row.template.chat.call_ending.marker)[2])

    def _rendered(self, template: PromptTemplate, results: list[dict[str, Any]]) -> str:
        calls = [ToolCall(each["name"], {"text": _MARK}, f"call{place:05}") for place, each in enumerate(results)]
        answers = [
            Message("tool", (each["content"],), tool_call_id=call.id, name=call.name)
            for call, each in zip(calls, results, strict=True)
        ]
        messages = (request("Hello."), Message("assistant", ("",), tool_calls=tuple(calls)), *answers)
        return template.prompt_for(Conversation("chat", messages, tuple(self.definitions)))


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair."""
    return text.encode(errors="replace").decode()
