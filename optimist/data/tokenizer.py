"""Loads, trains and saves tokenizers, without importing torch."""

import copy
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from args import UsageError
from optimist.data.readers import read_documents
from optimist.data.sources import SourceFile
from optimist.storage import hub
from optimist.storage.layout import NAMED_TEMPLATES, any_checkpoint
from optimist.utils import console, files

END_OF_TEXT = "<|endoftext|>"
DEFAULT_VOCAB_SIZE = 2048
SMALLEST_VOCAB_SIZE = 257  # 256 bytes and the end-of-text token
TRAINING_VERSION = 1

_SETTINGS_FILES = ("config.json", "generation_config.json", "special_tokens_map.json", "tokenizer_config.json")
_TEMPLATE_FILE = "chat_template.jinja"
_NAMED_TOKENS_KEY = "special_tokens_in_text"
_BPE_FILES = ("vocab.json", "merges.txt")
FILES = ("tokenizer.json", _TEMPLATE_FILE, NAMED_TEMPLATES, *_BPE_FILES, "added_tokens.json", *_SETTINGS_FILES)
_DEFAULT_SPECIAL_TOKENS = {"eos": (END_OF_TEXT, "</s>", "<eos>", "[EOS]", "[SEP]"), "bos": ()}


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").is_file() or all((folder / name).is_file() for name in _BPE_FILES)


class Tokenizer:
    """A Hugging Face tokenizer. A special token's string inside a text is encoded as plain text.

    Attributes:
        named_tokens: The exceptions: those of `data.special_tokens`, in this run or an earlier one.
        new_tokens: The id of each token that `with_special_tokens` or `with_template` named, and the ids that spelled
            it if it is new.
        stop_tokens: Those that stop generation, where the model lists several.
    """

    def __init__(self, folder: Path) -> None:
        if not has_tokenizer(folder):
            raise UsageError(
                f"{folder} has no tokenizer.json. transformers writes one: "
                "AutoTokenizer.from_pretrained(name).save_pretrained(folder). Then name it with --tokenizer_dir."
            )
        self.settings: dict[str, Any] = {}
        try:
            for name in _SETTINGS_FILES:
                path = folder / name
                if path.is_file():
                    self.settings |= json.loads(path.read_text(encoding="utf-8-sig"))
            path = folder / "source_generation_config.json"  # a checkpoint's copy of its base's
            stop_ids = (json.loads(path.read_bytes()) if path.is_file() else self.settings).get("eos_token_id")
            path = folder / _TEMPLATE_FILE
            if path.is_file():
                self.settings["chat_template"] = path.read_text(encoding="utf-8-sig")
            for path in sorted(folder.glob(NAMED_TEMPLATES)):
                templates = {"default": self.chat_template, **self.named_templates}
                templates[path.stem] = path.read_text(encoding="utf-8-sig")
                self.settings["chat_template"] = _as_setting(templates)
            path = folder / "tokenizer.json"
            self.definition = path.read_text(encoding="utf-8-sig") if path.is_file() else self._from_bpe_files(folder)
            self.named_tokens: list[str] = self.settings.get(_NAMED_TOKENS_KEY, [])
            self.backend = _make_backend(self.definition, self.named_tokens)
            stop_tokens = map(self.backend.id_to_token, stop_ids) if isinstance(stop_ids, list) else ()
            self.stop_tokens: list[str] = list(filter(None, stop_tokens))
        except Exception as error:  # tokenizers raises nothing narrower
            raise UsageError(f"cannot read {path}: {error}") from error
        self.new_tokens: dict[int, list[int]] = {}

        eos_id = self._special_id("eos")
        if eos_id is None:
            raise UsageError(f"the tokenizer in {folder} has no end-of-text token. Set eos_token in its config.")
        self.eos_id = eos_id
        self.bos_id = self._special_id("bos")
        adds_bos = self.settings.get("add_bos_token", self.backend.encode("a").ids[:1] == [self.bos_id])
        self.prefix = [self.bos_id] if adds_bos and self.bos_id is not None else []
        """The ids that start every document and prompt: the BOS token, or none."""

    @classmethod
    def from_name(cls, name: str, option: str = "tokenizer_dir") -> "Tokenizer":
        folder = hub.locate(name, FILES, option, is_enough=has_tokenizer)
        return cls(folder if has_tokenizer(folder) else any_checkpoint(folder) or folder)

    def with_special_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        """A copy in which each of them is one token, wherever it occurs."""
        if not tokens:
            return self
        for token in tokens:  # YAML reads [END] as a list of the word END
            if f"[{token}]" in (*self.special_ids, *self.named_tokens) and token not in self.special_ids:
                raise UsageError(f"""data.special_tokens has {token}. For the token [{token}], give '["[{token}]"]'.""")
        return self._with_tokens(dict.fromkeys(tokens, True), list(dict.fromkeys([*self.named_tokens, *tokens])))

    def with_template(self, template: Any, markers: dict[str, bool]) -> "Tokenizer":
        """A copy with that chat template, in which each marker is a token. `markers` says which are special."""
        result = self._with_tokens(markers, self.named_tokens) if markers else copy.copy(self)
        result.settings = self.settings | {"chat_template": template}
        return result

    def _with_tokens(self, tokens: dict[str, bool], named_tokens: list[str]) -> "Tokenizer":
        whole = tokenizers.Tokenizer.from_str(self.definition)
        added = {token.content for token in whole.get_added_tokens_decoder().values()}
        new = [token for token in tokens if token not in added]
        whole.add_tokens([tokenizers.AddedToken(token, normalized=False, special=tokens[token]) for token in new])
        result = copy.copy(self)
        for name in ("vocab_size", "fingerprint", "special_ids", "_special_tokens"):
            vars(result).pop(name, None)
        result.definition = whole.to_str() if new else self.definition
        result.named_tokens = named_tokens
        result.backend = _make_backend(result.definition, named_tokens)
        spellings = {token: self.encode(token) if self.backend.token_to_id(token) is None else [] for token in tokens}
        result.new_tokens = {whole.token_to_id(token): ids for token, ids in spellings.items()} | self.new_tokens
        return result

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab(with_added_tokens=True).values()) + 1

    @cached_property
    def fingerprint(self) -> str:
        return files.fingerprint([json.loads(self.definition), self.eos_id, self.prefix, *self.named_tokens])

    @cached_property
    def special_ids(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items() if token.special}

    @property
    def chat_template(self) -> str | None:
        template = self.settings.get("chat_template")
        return self.named_templates.get("default") if isinstance(template, list) else template

    @property
    def named_templates(self) -> dict[str, str]:
        """For a model that has several, such as one for tool use."""
        templates = self.settings.get("chat_template")
        return {each["name"]: each["template"] for each in templates} if isinstance(templates, list) else {}

    @property
    def end_of_text_markers(self) -> list[str]:
        """What ends a document in a plain text file. Corpora are often written with GPT-2's, for any model."""
        return list(dict.fromkeys(filter(None, [self.backend.id_to_token(self.eos_id), END_OF_TEXT])))

    def starts_with_special_token(self, text: str) -> bool:
        """Such a text was marked up by hand, or by a chat template. Prose only mentions one."""
        return text[:256].lstrip().startswith(self._special_tokens)

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        return tuple(token for token in self.special_ids if len(token.strip()) > 1)

    def check_token_id(self, largest_id: int, embedding_rows: int) -> None:
        if largest_id >= embedding_rows:
            raise UsageError(
                f"the text has token id {largest_id:,}, but the model's embedding has {embedding_rows:,} rows. Use the "
                f"model's own tokenizer, or set --model_config.vocab_size {self.vocab_size}."
            )

    def encode(self, text: str) -> list[int]:
        """The text's ids, without BOS or EOS."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def encode_all(self, texts: list[str], with_specials: bool = False) -> Iterator[list[int]]:
        """Encodes a batch in parallel. `with_specials` parses special tokens, as rendered templates need."""
        self.backend.encode_special_tokens = not with_specials
        try:
            return (encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False))
        finally:
            self.backend.encode_special_tokens = True

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """The ids of a rendered template, and where in the text each token ends."""
        self.backend.encode_special_tokens = False
        try:
            encoding = self.backend.encode(text, add_special_tokens=False)
        finally:
            self.backend.encode_special_tokens = True
        return encoding.ids, [end for _, end in encoding.offsets]

    def decode(self, ids: Sequence[int], with_specials: bool = False) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=not with_specials)

    def decode_after(self, before: list[int], ids: list[int]) -> str:
        """As it goes on from `before`. Decoded alone, it might lose its first space."""
        start, whole = self.decode(before[-8:]), self.decode(before[-8:] + ids)
        return whole.removeprefix(start) if whole.startswith(start) else self.decode(ids)

    def save(
        self,
        folder: Path,
        chat_templates: Mapping[str, str] | None = None,
        keeps_class: bool = True,
        visible: Sequence[str] = (),
    ) -> None:
        """Writes files that this class, litgpt and transformers all load. Decoding will not hide `visible` tokens.

        litgpt decodes by the original class's name. Given that name, transformers may not run tokenizer.json as it is.
        """
        settings: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": self.backend.id_to_token(self.eos_id),
            "bos_token": None if self.bos_id is None else self.backend.id_to_token(self.bos_id),
            "add_bos_token": bool(self.prefix),
        }
        kept = ("tokenizer_class", "chat_template") if keeps_class else ("chat_template",)
        settings |= {key: self.settings[key] for key in kept if key in self.settings}
        if self.named_tokens:
            special = [token for token in self.named_tokens if token not in visible]
            settings |= {_NAMED_TOKENS_KEY: self.named_tokens, "additional_special_tokens": special}
        settings |= {name: self.special_token(name) for name in ("pad_token", "unk_token") if self.special_token(name)}
        if chat_templates:
            is_alone = list(chat_templates) == ["default"]
            settings["chat_template"] = chat_templates["default"] if is_alone else _as_setting(chat_templates)
        definition = _as_ordinary(self.definition if keeps_class else self._with_prefix(), visible)
        (folder / "tokenizer.json").write_text(definition, encoding="utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), encoding="utf-8")

    def _with_prefix(self) -> str:
        """tokenizer.json, made to start a text with `prefix`. The original class may have seen to that itself."""
        expected = self.prefix + self.encode("a")
        if self.backend.encode("a").ids[: len(expected)] == expected:
            return self.definition
        backend = tokenizers.Tokenizer.from_str(self.definition)
        tokens = [(backend.id_to_token(token_id), token_id) for token_id in self.prefix]
        single = [token for token, _ in tokens] + ["$A"]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single=single, special_tokens=tokens)
        return backend.to_str()

    def special_token(self, setting: str) -> str | None:
        token = self.settings.get(setting)
        return token["content"] if isinstance(token, dict) else token

    def _from_bpe_files(self, folder: Path) -> str:
        """Builds tokenizer.json from GPT-2's older vocab.json and merges.txt, which are all that OPT ships."""
        if not self.settings.get("tokenizer_class", "GPT2").startswith("GPT2"):  # other families split text otherwise
            import transformers

            theirs = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return theirs.backend_tokenizer.to_str()
        backend = _byte_level_tokenizer(tokenizers.models.BPE.from_file(*(str(folder / name) for name in _BPE_FILES)))
        specials = {END_OF_TEXT, *(self.special_token(f"{role}_token") for role in ("bos", "eos", "pad", "unk"))}
        backend.add_special_tokens(sorted(token for token in specials if token and token in backend.get_vocab()))
        bos = self.special_token("bos_token") if self.settings.get("add_bos_token") else None
        if bos:
            backend.post_processor = tokenizers.processors.TemplateProcessing(
                single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
            )
        return backend.to_str()

    def _special_id(self, role: str) -> int | None:
        token = self.special_token(f"{role}_token")
        if token is not None:
            return self.backend.token_to_id(token)
        token_id = self.settings.get(f"{role}_token_id")
        if token_id is not None:
            return int(token_id[0] if isinstance(token_id, list) else token_id)
        defaults = map(self.backend.token_to_id, _DEFAULT_SPECIAL_TOKENS[role])
        return next((token_id for token_id in defaults if token_id is not None), None)


def _as_setting(templates: Mapping[str, str | None]) -> list[dict[str, str]]:
    """Named templates, as tokenizer_config.json lists them."""
    return [{"name": name, "template": template} for name, template in templates.items() if template]


def _as_ordinary(definition: str, tokens: Sequence[str]) -> str:
    """An added token that is not special is always matched in a text, and never hidden in decoding."""
    if not tokens:
        return definition
    parts = json.loads(definition)
    for token in parts["added_tokens"]:
        if token["content"] in tokens:
            token["special"] = False
    return json.dumps(parts)


def _make_backend(definition: str, named_tokens: list[str]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(_as_ordinary(definition, named_tokens))
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = True
    return backend


def train_tokenizer(sources: list[SourceFile], vocab_size: int, cache: Path) -> Tokenizer:
    """Trains a byte-level BPE of at most `vocab_size` tokens on a sample of the corpus, and caches it."""
    if vocab_size < SMALLEST_VOCAB_SIZE:
        raise UsageError(
            f"model_config.vocab_size is {vocab_size}, but a newly trained tokenizer has at least "
            f"{SMALLEST_VOCAB_SIZE} tokens. Raise it, or give --tokenizer_dir."
        )

    def build(folder: Path) -> None:
        console.say(f"Training a BPE tokenizer of up to {vocab_size:,} tokens on the corpus")
        backend = _byte_level_tokenizer(tokenizers.models.BPE())
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(list(_sample_text(sources, max(2_000_000, 500 * vocab_size))), trainer)
        (folder / "tokenizer.json").write_text(backend.to_str(pretty=True), encoding="utf-8")  # `save` has no OSError

    key = files.fingerprint([TRAINING_VERSION, vocab_size, [source.stamp() for source in sources]])
    return Tokenizer(files.cached_folder(cache / "tokenizers" / key, build))


def _byte_level_tokenizer(model: tokenizers.models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _sample_text(sources: list[SourceFile], characters: int) -> Iterator[str]:
    """Yields about that many characters, from the starts of files in a fixed shuffled order."""
    per_file = max(characters // max(1, len(sources)), characters // 16)
    for index in sorted(range(len(sources)), key=lambda index: hashlib.sha256(b"%d" % index).digest()):
        taken = 0
        for block in itertools.chain.from_iterable(read_documents(sources[index])):
            yield block
            taken += len(block)
            if taken >= per_file:
                break
        characters -= taken
        if characters <= 0:
            return
