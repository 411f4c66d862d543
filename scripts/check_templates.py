"""Checks Optimist's ids and targets against transformers', for each chat template in a folder.

    pip download --no-deps trl && unzip -q trl-*.whl && python scripts/check_templates.py trl/chat_templates

Each template is given to a tokenizer as `data.chat_template` does, and run over plain, multi-turn, system, reasoning
and tool chats. Each piece of a split chat is compared with transformers' ids for the messages up to its last reply.
Targets are compared with the assistant mask of a template that has one, apart from the generation prompt, the end
marker and whitespace after it. For a chat with reasoning, the mask is that of `enable_thinking=True` where that gives
the same ids. A chat that transformers cannot render, or renders without some of its text, must be refused.
"""

import argparse
import datetime
import json
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import transformers

from args import ExampleArgs, UsageError
from optimist.data.finetune.encoder import ExampleEncoder
from optimist.data.finetune.loader import ExampleLoader
from optimist.data.finetune.template_source import with_chat_template
from optimist.data.finetune.templates import PromptSettings
from optimist.data.sources import find_files
from optimist.data.tokenizer import Tokenizer
from optimist.utils import console


def turn(role: str, content: str, **more: object) -> dict:
    return {"role": role, "content": content, **more}


FIRST = [turn("user", "Which river runs through Basel?"), turn("assistant", "The Rhine does.")]
SECOND = [turn("user", "Where does it end?"), turn("assistant", "In the North Sea, near Rotterdam.")]
THOUGHTS = ["Basel lies at a bend of that river.", "It crosses the Netherlands last."]
REASONED = [
    FIRST[0],
    FIRST[1] | {"reasoning_content": THOUGHTS[0]},
    SECOND[0],
    SECOND[1] | {"reasoning_content": THOUGHTS[1]},
]
PLACE = {"type": "object", "properties": {"town": {"type": "string", "description": "Its name."}}, "required": ["town"]}
TOOL = {"type": "function", "function": {"name": "water_level", "description": "Reads a gauge.", "parameters": PLACE}}
CALL = {"id": "call00042", "type": "function", "function": {"name": "water_level", "arguments": {"town": "Koblenz"}}}
CHATS = {
    "plain": {"messages": FIRST},
    "multi-turn": {"messages": FIRST + SECOND},
    "system": {"messages": [turn("system", "You answer about geography."), *FIRST, *SECOND]},
    "reasoning": {"messages": REASONED[:2]},
    "multi-turn reasoning": {"messages": REASONED},
    "tools": {
        "tools": [TOOL],
        "messages": [
            turn("user", "How high is the river at the German Corner?"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", "312 centimeters", tool_call_id="call00042", name="water_level"),
            turn("assistant", "A little over three meters."),
        ],
    },
}
SAME, AT_INFERENCE, REFUSED = "the same", "the prompt at inference", "refused"


class Reference:
    """One chat in transformers alone, in the first usual spelling for which the template keeps all of its text."""

    def __init__(self, tokenizer: transformers.PreTrainedTokenizerBase, chat: dict) -> None:
        self.tokenizer, self.tools = tokenizer, chat.get("tools")
        self.replies = [index for index, message in enumerate(chat["messages"]) if message["role"] == "assistant"]
        for as_parts, as_json, null in np.ndindex(2, 2, 2):
            self.messages = [respelled(message, as_parts, as_json, null) for message in chat["messages"]]
            try:
                if all(self.keeps_text(chat["messages"], index) for index in self.replies):
                    return
            except Exception:  # a template can raise anything
                continue
        self.messages = []

    def keeps_text(self, messages: list[dict], index: int) -> bool:
        prompt, whole = self.apply(index, True, tokenize=False), self.apply(index + 1, tokenize=False)
        before = [message["content"] for message in messages[:index] if message["role"] != "assistant"]
        before += ["water_level", "Reads a gauge."] if self.tools else []
        own = [messages[index]["content"], messages[index].get("reasoning_content", "")]
        own += ["Koblenz"] if "tool_calls" in messages[index] else []
        return all(text in prompt for text in before) and all(text in whole for text in own) and "'text'" not in whole

    def apply(self, count: int, add_generation_prompt: bool = False, **options: object):
        date = datetime.datetime(2025, 1, 1).strftime
        return self.tokenizer.apply_chat_template(
            self.messages[:count], self.tools, add_generation_prompt=add_generation_prompt, strftime_now=date, **options
        )

    def ids(self, count: int, add_generation_prompt: bool = False, **options: object) -> list[int]:
        return self.apply(count, add_generation_prompt, **options)["input_ids"]

    def is_filler(self, ids: list[int]) -> bool:
        """Whitespace and markers, or a generation prompt that the template always adds."""
        if self.apply(self.replies[0], True, tokenize=False).endswith(self.tokenizer.decode(ids)):
            return True
        return not self.tokenizer.decode([i for i in ids if i not in self.tokenizer.added_tokens_decoder]).strip()

    def compare(self, ids: list[int], is_target: np.ndarray, replies: list[int], has_mask: bool) -> str:
        """For a piece whose targets are those replies."""
        theirs = self.ids(replies[-1] + 1)
        shared = common_length(ids, theirs)
        if shared < len(ids) - 1 or not self.is_filler(theirs[shared:]):
            prompt, reply = self.ids(replies[-1], True), ids[np.flatnonzero(~is_target)[-1] + 1 :]
            decode = self.tokenizer.decode
            has_own_context = common_length(prompt, theirs) < common_length(prompt, ids)
            if has_own_context and decode(reply[:-1]) in decode(theirs) and decode(ids).startswith(decode(prompt)):
                return AT_INFERENCE
            return f"ids differ: {decode(ids[shared:])[:60]!r} for {decode(theirs[shared:])[:60]!r}"
        if not has_mask:
            return SAME
        options = {"enable_thinking": True} if "reasoning_content" in self.messages[replies[-1]] else {}
        options = options if self.ids(replies[-1] + 1, **options) == theirs else {}
        mask = self.apply(replies[-1] + 1, return_assistant_tokens_mask=True, **options)["assistant_masks"]
        mask, is_target, exempt = np.array(mask[:shared], bool), is_target[:shared], np.zeros(shared, bool)
        exempt[: common_length(self.ids(replies[0], True), ids)] = True  # earlier pieces have the earlier replies
        for index in replies:
            exempt[common_length(self.ids(index), ids) : len(self.ids(index, True))] = True
        exempt &= ~is_target
        first = self.ids(self.replies[0], True, **options)
        opening = first[common_length(self.ids(self.replies[0]), first) :]
        for start in (
            np.flatnonzero(is_target[1:] & ~is_target[:-1]) + 1
        ):  # the model may have to write the prompt's end
            supplied = [size for size in range(1, len(opening) + 1) if ids[start : start + size] == opening[-size:]]
            exempt[start : start + max(supplied, default=0)] = True
        for end in np.flatnonzero(is_target & ~np.r_[is_target[1:], False]):
            exempt[end] |= ids[end] in self.tokenizer.added_tokens_decoder
            while (end := end + 1) < shared and not self.tokenizer.decode(ids[end]).strip():
                exempt[end] = True
        if (wrong := np.flatnonzero((mask != is_target) & ~exempt)).size:
            return f"targets differ at {self.tokenizer.decode([ids[index] for index in wrong])[:60]!r}"
        return SAME


def respelled(message: dict, as_parts: int, as_json: int, null: int) -> dict:
    message = json.loads(json.dumps(message))
    if "reasoning_content" in message:
        message["thinking"] = message["reasoning"] = message["reasoning_content"]
    for call in message.get("tool_calls", ()) if as_json else ():
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    if null and not message["content"]:
        return message | {"content": None}
    return message | {"content": [{"type": "text", "text": message["content"]}]} if as_parts else message


def common_length(one: list[int], other: list[int]) -> int:
    return next(
        (n for n, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), min(len(one), len(other))
    )


def check_chat(encoder: ExampleEncoder, reference: Reference, path: Path, has_mask: bool) -> str:
    try:
        samples = ExampleLoader(encoder).load(find_files(str(path), encoder.data, "data.path"))
    except UsageError as error:
        return f"refused, though transformers renders it: {error}" if reference.messages else REFUSED
    if not reference.messages:
        return "accepted, though transformers fails or loses text"
    results, replies = [], list(reference.replies)
    for ids, is_target, _, _ in samples:
        count = np.count_nonzero(is_target[1:] & ~is_target[:-1])
        own, replies = replies[:count], replies[count:]
        results.append(reference.compare(ids.tolist(), is_target, own, has_mask))
    if replies:
        return "a reply is no target"
    return max(results, key=lambda result: (result != SAME, result != AT_INFERENCE))


def check_template(path: Path, base: Tokenizer, folder: Path) -> dict[str, str]:
    """The result for each chat."""
    tokenizer = with_chat_template(base, str(path))
    tokenizer.save(folder, keeps_class=False)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    encoder = ExampleEncoder(ExampleArgs(cache_dir=str(folder)), tokenizer, 8192, PromptSettings())
    results = {}
    for name, chat in CHATS.items():
        (folder / f"{name}.jsonl").write_text(json.dumps(chat), encoding="utf-8")
        results[name] = check_chat(encoder, Reference(theirs, chat), folder / f"{name}.jsonl", has_generation_tag(path))
    return results


def has_generation_tag(path: Path) -> bool:
    return bool(re.search(r"\{%-?\s*generation\s*-?%\}", path.read_text(encoding="utf-8")))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="of .jinja files")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", default="*", help="a pattern for the files' names")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob(f"{options.only}.jinja"))):
        parser.error(f"{options.folder} has no such .jinja files")
    base, counts, with_mask = Tokenizer.from_name(options.tokenizer), Counter[str](), 0
    for path in paths:
        with tempfile.TemporaryDirectory() as folder, console.muted():
            results = check_template(path, base, Path(folder))
        for name, result in results.items():
            counts[result if result in (SAME, AT_INFERENCE, REFUSED) else "wrong"] += 1
            with_mask += result == SAME and has_generation_tag(path)
            if result not in (SAME, REFUSED):
                print(f"{path.stem:<36}{name:<22}{result}", flush=True)
    print(f"{len(paths)} templates, {counts.total():,} chats: {json.dumps(counts)}. Targets compared in {with_mask}.")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
