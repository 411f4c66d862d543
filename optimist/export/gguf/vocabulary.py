"""A tokenizer as GGUF's metadata. llama.cpp has its own code for splitting text, and is told which of its rules to use.

Its converter finds the rule by a hash of the tokenizer's output, so it refuses a new one. Here it goes by the pattern.
"""

import json
import re
from typing import Any

import gguf

from args import UsageError
from optimist.data.finetune.segment_ids import encode_prompt
from optimist.export.request import ExportRequest
from optimist.utils import console

_GPT4_STYLE = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2 = "GPT-2's pattern"
# By the steps that split a text, and by whether a word that is in the vocabulary skips the merges.
_RULES = {
    ((_GPT2,), False): "gpt-2",
    (("single digits", _GPT2), False): "smollm",
    ((_GPT4_STYLE.replace("DIGITS", r"\p{N}"),), False): "qwen2",
    ((_GPT4_STYLE.replace("DIGITS", r"\p{N}{1,3}"),), True): "llama-bpe",
    ((_GPT4_STYLE.replace("DIGITS", r"\p{N}{1,3}"),), False): "dbrx",
}
_UNUSED_MERGE = "\u2581 \u2581"  # llama.cpp needs one. No byte is spelled like this


class UnsupportedError(UsageError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"--format gguf cannot write {what}. Export it for transformers, and run llama.cpp's "
            "convert_hf_to_gguf.py on that folder."
        )


def add_vocabulary(writer: gguf.GGUFWriter, request: ExportRequest, rows: int) -> None:
    """`rows` are the embedding's."""
    template = request.dialogue
    tokenizer = template.tokenizer
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise UnsupportedError(f"a {model['type']} tokenizer of this kind")
    tokenizer.check_token_id(tokenizer.vocab_size - 1, rows)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [gguf.TokenType.UNUSED] * rows
    for token, index in model["vocab"].items():
        is_byte = model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", token)
        tokens[index], types[index] = token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in definition["added_tokens"]:
        tokens[added["id"]] = added["content"]
        is_hidden = added["special"] and added["content"] not in request.visible_tokens
        types[added["id"]] = gguf.TokenType.CONTROL if is_hidden else gguf.TokenType.USER_DEFINED

    if model.get("byte_fallback"):
        _add_sentencepiece(writer, definition, tokens, merges)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting_rule(definition))
        writer.add_token_merges([" ".join(merge) for merge in merges] or [_UNUSED_MERGE])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id(tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    writer.add_add_bos_token(adds_bos(request))
    writer.add_add_eos_token(False)
    others = [
        token
        for token in dict.fromkeys([template.stop_id, *request.generation["eos_token_id"]])
        if token != tokenizer.eos_id
    ]
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)
    if others[2:]:
        console.warn(f"GGUF has room for three stop tokens, so {tokens[others[2]]} is left out.")
    templates = [{"name": name, "template": source} for name, source in chat_templates(request).items()]
    if templates:
        writer.add_chat_template(templates if templates[1:] else templates[0]["template"])


def adds_bos(request: ExportRequest) -> bool:
    """llama.cpp adds it to chats too, where transformers leaves that to the template."""
    template = request.dialogue
    prefix = template.tokenizer.prefix
    if not prefix or "default" not in request.chat_templates:
        return bool(prefix)
    return encode_prompt(template, template.prompt("Hello."))[:1] == prefix


def chat_templates(request: ExportRequest) -> dict[str, str]:
    """llama.cpp always has a BOS token to give a template, and never one for padding or unknown text."""
    tokens = request.dialogue.chat.special_tokens
    unlike = {name: text for name, text in tokens.items() if name != "eos_token" and not (name == "bos_token" and text)}

    def with_values(source: str) -> str:
        used = [name for name in unlike if name in source]
        return "".join(f"{{% set {name} = {json.dumps(unlike[name], ensure_ascii=False)} %}}" for name in used) + source

    return {name: with_values(source) for name, source in request.chat_templates.items()}


def _splitting_rule(definition: dict[str, Any]) -> str:
    if _steps(definition["normalizer"], "normalizers") not in ([], [{"type": "NFC"}]):
        raise UnsupportedError("a tokenizer that normalizes its text")
    steps = _steps(definition["pre_tokenizer"], "pretokenizers")
    names = []
    for step in steps:
        if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
            names += [_GPT2] if step.get("use_regex", True) else []
        elif step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
            names.append(step["pattern"].get("Regex"))
        else:
            names.append("single digits" if step.get("individual_digits") else step["type"])
    rule = _RULES.get((tuple(names), bool(definition["model"].get("ignore_merges"))))
    if rule is None or steps[-1]["type"] != "ByteLevel":
        raise UnsupportedError("a tokenizer that splits its text as this one does")
    return rule


def _add_sentencepiece(writer: gguf.GGUFWriter, definition: dict[str, Any], tokens: list[str], merges: list) -> None:
    """llama.cpp joins the neighbors that give the token with the highest score, so the first merge scores highest."""
    steps = _steps(definition["normalizer"], "normalizers") + _steps(definition["pre_tokenizer"], "pretokenizers")
    kinds = {step["type"] for step in steps}
    if not kinds or not kinds <= {"Prepend", "Replace", "Metaspace"} or any(step.get("split") for step in steps):
        raise UnsupportedError("a tokenizer that splits or normalizes its text as this one does")
    ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
    schemes = {step.get("prepend_scheme", "always") for step in steps if step["type"] != "Replace"} - {"never"}
    if schemes == {"first"}:
        console.warn("llama.cpp puts a space after each special token, which this tokenizer does not.")
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    writer.add_add_space_prefix(bool(schemes))


def _steps(part: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    return [] if part is None else part.get(key, [part])
