"""A checkpoint with its tokenizer and its prompt style."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from optimist.checkpoint.format import MANIFEST_FILE
from optimist.data.examples.schemas import Instruction
from optimist.data.examples.templates import PromptTemplate, saved_styles
from optimist.data.examples.tokenize import encode_prompt
from optimist.data.tokenizer import Tokenizer
from optimist.distributed.topology import count_gpus
from optimist.model.generation import continue_ids
from optimist.model.loading import find_checkpoint
from optimist.model.native.config import Config, make_config, saved_fields
from optimist.model.native.gpt import GPT
from optimist.model.weights import load_as_trained

FP32_SHARE = 0.6  # of a GPU's memory. A larger model is loaded in bf16


@dataclass(frozen=True)
class TrainedModel:
    folder: Path
    config: Config
    tokenizer: Tokenizer
    base: str | None = None
    """Where an adapter's base is, if not where it was."""

    @classmethod
    def named(
        cls, name: str, tokenizer_dir: str | None = None, base: str | None = None, model_name: str | None = None
    ) -> "TrainedModel":
        folder = find_checkpoint(name, "checkpoint", model_name=model_name)
        return cls(folder, make_config(saved_fields(folder)), Tokenizer.named(tokenizer_dir or str(folder)), base)

    @property
    def style(self) -> str:
        """The one it was finetuned with. Else a model with a chat template chats, unless we pretrained it."""
        chats = self.tokenizer.chat_template and not (self.folder / MANIFEST_FILE).exists()
        return saved_styles(self.folder).get("style") or ("chat" if chats else "plain")

    def load(self, length: int) -> GPT:
        device, dtype = torch.device("cpu"), torch.float32
        if count_gpus():
            with torch.device("meta"):
                size = 4 * sum(param.numel() for param in GPT(self.config).parameters())
            device = torch.device("cuda")
            dtype = torch.bfloat16 if size > FP32_SHARE * torch.cuda.mem_get_info()[0] else dtype
        return load_as_trained(self.folder, length, device, dtype, self.base)

    def generate(self, request: Instruction, style: str | None, max_new_tokens: int, **sampling: Any) -> str:
        """The reply, or in the plain style the text with its continuation."""
        tokenizer = self.tokenizer
        prompter = PromptTemplate(tokenizer, self.style if style in (None, "auto") else str(style))
        prompt = encode_prompt(prompter, prompter.prompt(request)) or [tokenizer.eos_id]
        tokenizer.check_fits(max(prompt), self.config.padded_vocab_size)
        model = self.load(min(self.config.block_size, len(prompt) + max_new_tokens))
        new = continue_ids(
            model, prompt, max_new_tokens, eos_id=prompter.stop_id, vocab_size=tokenizer.vocab_size, **sampling
        )
        return tokenizer.decode(prompt + new if prompter.style == "plain" else new)
