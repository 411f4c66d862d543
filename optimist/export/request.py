"""What is to be exported, and the choices that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from optimist.data.finetune.style_template import as_chat_template
from optimist.data.finetune.templates import PromptTemplate
from optimist.export.generation_settings import generation_settings
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.starting_weights import is_from_scratch


@dataclass(frozen=True)
class ExportRequest:
    """
    Attributes:
        template: In the style of most of the examples that it was trained on.
        dialogue: In the style in which it has learned to answer, as `chat` uses it.
        dtype: The user's, if any.
    """

    saved: SavedModel
    template: PromptTemplate
    dialogue: PromptTemplate
    target: Path
    form: str
    dtype: str | None = None
    text_only: bool = False

    @property
    def has_own_weights(self) -> bool:
        """Whether it took at most its architecture from a published model."""
        return self.saved.spec.origin.is_pretrained_here or is_from_scratch(self.saved.folder)

    @property
    def source_dtype(self) -> str | None:
        """That of the published model that it comes from, if it has 16 bits."""
        config = self.saved.spec.origin.config
        configs = (config, config.get("text_config") or {})
        stated = next(filter(None, (each.get(key) for each in configs for key in ("dtype", "torch_dtype"))), None)
        return stated if stated in ("bfloat16", "float16") and not self.has_own_weights else None

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """By name. If it has learned another style than its tokenizer's default, that one is kept as `original`."""
        tokenizer = self.dialogue.tokenizer
        learned = as_chat_template(self.dialogue)
        if learned is None:
            return tokenizer.named_templates
        is_replaced = tokenizer.chat_template not in (None, learned)
        original = {"original": tokenizer.chat_template or ""} if is_replaced else {}
        return original | tokenizer.named_templates | {"default": learned}

    @cached_property
    def generation(self) -> dict:
        settings = generation_settings(self.saved, self.template)
        return settings | {
            "eos_token_id": list(dict.fromkeys([*settings["eos_token_id"], *sorted(self.dialogue.stop_ids)]))
        }

    @property
    def visible_tokens(self) -> list[str]:
        """Those that the user added for it to write. Readers hide special tokens, so only the stop tokens stay so."""
        tokenizer = self.template.tokenizer
        stop_ids = self.generation["eos_token_id"]
        return [token for token in tokenizer.named_tokens if tokenizer.backend.token_to_id(token) not in stop_ids]
