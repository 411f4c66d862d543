"""`data.chat_template`: gives a tokenizer the template of a file, of another model, or ours, with its markers."""

import re
from pathlib import Path

import yaml

from args import UsageError
from optimist.data.finetune.chat_template import ChatTemplate, with_bos
from optimist.data.finetune.conversation import Conversation, Message, reply, request
from optimist.data.tokenizer import Tokenizer
from optimist.utils.text import as_text, first_invalid_character

CHATML_FILE = Path(__file__).with_name("chatml.jinja")
MAX_TEMPLATE_CHARACTERS = 1 << 20
_BARRED_MARKER = re.compile(r"<[|｜][\w▁/-]+[|｜]?>|<[\w▁/-]+[|｜]>")
_MARKER = re.compile(r"<[|｜/]?[\w▁-]+[|｜]?>|\[/?[A-Z_]{2,}\]")
# Users' own text has these tags, and decoding must keep them, so they are not special.
_TAG_IN_TEXT = re.compile("think|reason|tool", re.IGNORECASE)


def with_chat_template(tokenizer: Tokenizer, name: str, resumed: Path | None = None) -> Tokenizer:
    """A resumed run has the template in its checkpoint, so it needs no network, and the file may be gone."""
    if resumed and not Path(name).expanduser().exists() and _was_trained_with(resumed, name):
        return Tokenizer(resumed)
    if name == "chatml":
        template = with_bos(CHATML_FILE.read_text(encoding="utf-8"), tokenizer)
        return tokenizer.with_template(template, {"<|im_start|>": True, "<|im_end|>": True})
    path = Path(name).expanduser()
    if path.is_file():
        template = _read_file(path)
        sample = _sample(tokenizer.with_template(template, {}))
        found = {*_BARRED_MARKER.findall(template), *_MARKER.findall(sample)}
        markers = {
            token: not _TAG_IN_TEXT.search(token) or bool(_BARRED_MARKER.match(token)) for token in sorted(found)
        }
        # Markers of any other spelling count if the tokenizer has them.
        return tokenizer.with_template(template, markers | _used_tokens(tokenizer, template + sample))
    if path.suffix in (".jinja", ".jinja2", ".j2"):
        raise UsageError(f"data.chat_template: there is no file {name}.", "data.chat_template")
    other = Tokenizer.from_name(name, "data.chat_template")
    if not other.chat_template:
        raise UsageError(f"data.chat_template: {name} has no chat template.", "data.chat_template")
    sources = "".join([other.chat_template, *other.named_templates.values()])
    sample = _sample(tokenizer.with_template(other.chat_template, {}))
    return tokenizer.with_template(other.settings["chat_template"], _used_tokens(other, sources + sample))


def _was_trained_with(checkpoint: Path, name: str) -> bool:
    config = yaml.safe_load((checkpoint / "config.yaml").read_text(encoding="utf-8"))
    return config["data"].get("chat_template") == name


def _read_file(path: Path) -> str:
    try:
        with as_text(path.open("rb")) as stream:
            text = stream.read(MAX_TEMPLATE_CHARACTERS + 1)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"data.chat_template: cannot read {path}: {error}.") from error
    if len(text) > MAX_TEMPLATE_CHARACTERS or first_invalid_character(text) is not None or path.suffix == ".json":
        raise UsageError(
            f"data.chat_template: {path} must be a Jinja template in UTF-8, of up to {MAX_TEMPLATE_CHARACTERS:,} "
            "characters. For a model's template, name its folder."
        )
    return text


def _sample(tokenizer: Tokenizer) -> str:
    """A rendered chat, which shows the markers that the template puts together from parts."""
    template = ChatTemplate(tokenizer)
    chat = (request("Hello."), reply("Hello."), request("Hello."))
    plain = template.try_to_render(*chat, add_generation_prompt=True)
    if not plain:
        template.prompt(Conversation("chat", chat))  # raises the template's error
    return plain + template.try_to_render(Message("system", ("Hello.",)), *chat[:2])


def _used_tokens(tokenizer: Tokenizer, text: str) -> dict[str, bool]:
    added = tokenizer.backend.get_added_tokens_decoder().values()
    return {token.content: token.special for token in added if token.content.strip() and token.content in text}
