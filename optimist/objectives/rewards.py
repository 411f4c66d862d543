"""Reward functions, called as TRL calls them. Each call has the completions of one prompt."""

import math
import numbers
import re
import types
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from args import ObjectiveArgs, UsageError
from optimist.data.finetune.prompts import PromptRow
from optimist.data.readers.record import find_column
from optimist.errors import ObjectiveError, one_line
from optimist.objectives.rollouts import Episode
from optimist.objectives.tools import awaited, load_function

ANSWER_COLUMNS = ("answer", "solution", "output", "completion", "target")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][+-]?\d{1,3}(?!\d))?")
_ENDS_IN_PARTS = re.compile(r"\d[,./: \u00a0\u202f]$")  # before the last digits of 1/2, 2,5 or 1 230


def exact_answer(row: PromptRow, text: str) -> float:
    """Apart from case, spacing and a final period."""
    given, answer = (" ".join(each.casefold().split()).removesuffix(".") for each in (text, _answer(row)))
    return float(given == answer)


def final_number(row: PromptRow, text: str) -> float:
    """Whether the last number in the text is the last one in the answer."""
    given, answer = (_last_number(each) for each in (text, _answer(row)))
    if not answer or _ENDS_IN_PARTS.search(answer.string[: answer.start()]):
        raise UsageError(
            f"{row.where}: the reward final_number needs an answer that ends in a number such as -1,234.5, "
            f"and this one ends in {_answer(row)[-20:]!r}. Rewrite it, or use exact_answer."
        )
    return float(given is not None and Decimal(given[0].replace(",", "")) == Decimal(answer[0].replace(",", "")))


def _last_number(text: str) -> re.Match[str] | None:
    return next(reversed(list(_NUMBER.finditer(text.replace("−", "-")))), None)


def _answer(row: PromptRow) -> str:
    column = next(filter(None, (find_column(row.columns, name) for name in ANSWER_COLUMNS)), None)
    if column is None or not isinstance(row.columns[column], str | numbers.Number):
        raise UsageError(
            f"{row.where}: the reward needs the right answer, in a column named {' or '.join(ANSWER_COLUMNS)}."
        )
    return str(row.columns[column])


def function_name(reference: str) -> str:
    return re.split("[:.]", reference)[-1]


class Rewards:
    """
    Attributes:
        logged: What the functions have passed to `log_metric` since it was last cleared.
    """

    def __init__(self, args: ObjectiveArgs, rows: Sequence[PromptRow], max_steps: Callable[[], int]) -> None:
        built_in: dict[str, Callable[[PromptRow, str], float]] = {
            "exact_answer": exact_answer,
            "final_number": final_number,
        }
        built_in["pattern"] = lambda _, text: float(bool(re.search(args.pattern or "", text, re.DOTALL)))
        references = args.reward_names()
        self.names = list(map(function_name, references))
        if len(set(self.names)) < len(self.names):
            raise UsageError("objective.rewards has two functions of one name. Rename one.", "objective.rewards")
        self.weights = np.array(args.reward_weights or [1.0] * len(references))
        self.columns = list(dict.fromkeys(column for row in rows for column in row.columns))
        self.max_steps = max_steps
        self.logged: dict[str, list[float]] = {}
        self.functions: list[Callable[..., Any]] = []
        for reference in references:
            if reference in built_in:
                for row in rows:  # a row without an answer should not wait for its step
                    built_in[reference](row, "")
                self.functions.append(partial(_on_last_replies, built_in[reference]))
            else:
                self.functions.append(partial(self._call_as_trl, load_function("objective.rewards", reference)))

    def score(self, rows: Sequence[PromptRow], groups: Sequence[Sequence[Episode]], step: int) -> np.ndarray:
        """As (prompts, completions, functions), with NaN where a function returned None."""
        results = []
        for row, group in zip(rows, groups, strict=True):
            for function in self.functions:
                try:
                    results.append(function(row, group, step))
                except Exception as error:
                    results.append(error)
        found = iter(awaited(results))
        scores = [
            [_checked(next(found), len(group), name, row) for name in self.names]
            for row, group in zip(rows, groups, strict=True)
        ]
        return np.array(scores).transpose(0, 2, 1) if scores else np.zeros((0, 0, len(self.names)))

    def total(self, scores: np.ndarray) -> np.ndarray:
        return np.nansum(scores * self.weights, axis=-1)

    def _call_as_trl(self, function: Callable[..., Any], row: PromptRow, group: Sequence[Episode], step: int) -> Any:
        assert row.conversation is not None
        turns = [{"role": each.role, "content": each.content} for each in row.conversation.messages]
        prompt = row.columns.get("prompt", turns if row.conversation.kind == "chat" else turns[-1]["content"])
        is_chat = isinstance(prompt, list) or row.conversation.tools
        columns = {name: [row.columns.get(name)] * len(group) for name in self.columns if name != "prompt"}
        own = {
            "prompts": [prompt] * len(group),
            "completions": [each.messages if is_chat else each.messages[0]["content"] for each in group],
            "completion_ids": [list(each.ids) for each in group],
            "trainer_state": types.SimpleNamespace(global_step=step, max_steps=self.max_steps()),
            "log_metric": lambda name, value: self.logged.setdefault(name, []).append(float(value)),
            "log_extra": lambda name, values: None,
        }
        return function(**columns | own)


def _on_last_replies(
    function: Callable[[PromptRow, str], float], row: PromptRow, group: Sequence[Episode], step: int
) -> list[float]:
    return [function(row, each.messages[-1]["content"]) for each in group]


def _checked(result: Any, count: int, name: str, row: PromptRow) -> list[float]:
    if isinstance(result, BaseException):
        raise ObjectiveError(f"the reward {name} failed on {row.where}, with {one_line(result)}")  # type: ignore[arg-type]
    try:
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        values = []
    if len(values) != count or not all(value is None or math.isfinite(value) for value in values):
        needed = f"a finite number or None for each of its {count} completions"
        raise ObjectiveError(
            f"the reward {name} returned {repr(result)[:100]} on {row.where}, and must return {needed}."
        )
    return [math.nan if value is None else value for value in values]
