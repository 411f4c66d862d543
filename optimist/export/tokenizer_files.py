"""Writes an export's tokenizer, and checks that its reader gets the ids that training gave."""

from pathlib import Path
from typing import Any

import litgpt
import transformers

from optimist.data.finetune.conversation import Conversation, Message, reply, request
from optimist.data.finetune.segment_ids import encode_prompt
from optimist.data.finetune.templates import PromptTemplate
from optimist.export.request import ExportRequest
from optimist.export.verification import TEXT, ExportMismatchError
from optimist.model.hf.config import quiet


def save_tokenizer(export: ExportRequest, folder: Path) -> None:
    export.template.tokenizer.save(folder, export.chat_templates, export.form == "litgpt", export.visible_tokens)


def check_tokenizer(export: ExportRequest, folder: Path) -> None:
    """For plain text, around special tokens, and through the chat template. Added tokens must survive decoding."""
    ours, reader = export.template.tokenizer, "litgpt" if export.form == "litgpt" else "transformers"
    markers = [export.dialogue.end_of_reply, *ours.named_tokens]
    marked = "".join(f"{marker}Word{marker} word\n" for marker in markers)
    expected = {"plain text": ours.prefix + ours.encode(TEXT), "special tokens": next(ours.encode_all([marked], True))}
    hidden: list[str] = []
    try:
        if export.form == "litgpt":
            theirs: Any = litgpt.Tokenizer(folder)
            found = {"plain text": theirs.encode(TEXT).tolist()}
            found["special tokens"] = theirs.encode("a" + marked, bos=False).tolist()
            expected["special tokens"] = next(ours.encode_all(["a" + marked], True))
        else:
            with quiet():
                theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                found = {"plain text": theirs(TEXT)["input_ids"][: len(expected["plain text"])]}
                found["special tokens"] = theirs(marked, add_special_tokens=False)["input_ids"]
                shown = theirs.decode(found["special tokens"], skip_special_tokens=True)
                hidden = [token for token in export.visible_tokens if token not in shown]
                if "default" in export.chat_templates:
                    found["a chat"], expected["a chat"] = _chat_ids(theirs, export.dialogue)
    except Exception as error:
        raise ExportMismatchError(f"{reader} cannot use its tokenizer: {type(error).__name__}: {error}.") from error
    for kind, ids in expected.items():
        if list(found[kind]) != ids:
            raise ExportMismatchError(
                f"for {kind}, {reader} gets other token ids from its tokenizer than training did."
            )
    if hidden:
        raise ExportMismatchError(f"{reader} would hide {hidden[0]} in its replies.")


def _chat_ids(theirs: Any, template: PromptTemplate) -> tuple[list[int], list[int]]:
    """Theirs and ours. A template that was made from a style is tried on each kind of turn."""
    earlier = () if template.style == "chat" else (Message("system", ("Be brief.",)), request("Hi."), reply("Hello."))
    chat = Conversation("chat", (*earlier, request(TEXT)))
    if template.style == "chat":
        messages, _ = template.chat.spell(chat, next(template.chat.forms(chat)))
    else:
        messages = [{"role": message.role, "content": message.content} for message in chat.messages]
    options = dict(add_generation_prompt=True, return_dict=False, strftime_now=template.chat.date.strftime)
    return theirs.apply_chat_template(messages, **options), encode_prompt(template, template.prompt_for(chat))
