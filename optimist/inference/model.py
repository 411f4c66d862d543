"""A checkpoint with its tokenizer and its prompt style, ready to use."""

import dataclasses
import importlib.util
import math
from pathlib import Path
from typing import Any

import torch

from args import ExampleArgs, UsageError, split_names
from optimist.causal_lm import CausalLM
from optimist.checkpoint.resume import read_saved_arguments
from optimist.config.options import GGUF_DTYPES, check_export
from optimist.config.parse import evaluation_data, read_overrides
from optimist.data.finetune.encoder import ExampleEncoder
from optimist.data.finetune.loader import ExampleLoader
from optimist.data.finetune.segment_ids import encode_prompt
from optimist.data.finetune.templates import PromptSettings, PromptTemplate
from optimist.data.tokenizer import Tokenizer
from optimist.distributed.topology import count_gpus
from optimist.export.generation_settings import default_sampling, generation_settings
from optimist.inference.chat import Chat
from optimist.inference.evaluate import load_samples, measure
from optimist.model.adapters.bases import places_in_its_run
from optimist.model.decoding import Sampling, generate
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.checkpoints import find_model
from optimist.model.loading.saved_model import SavedModel
from optimist.storage import layout
from optimist.storage.ownership import MANIFEST_FILE
from optimist.utils import console
from optimist.utils.process import preserve_process_state

FP32_SHARE = 0.6  # of a GPU's memory. A larger model is loaded in bf16


class TrainedModel:
    """What `load` returns. The weights are read on first use, and then kept.

    Attributes:
        folder: The checkpoint. A Hugging Face model's is its converted copy in the cache.
        backend: "native", "transformers" or "factory".
        tokenizer: It has `encode` and `decode`.
        prompt_style: The one that it was finetuned with. Else chat for a model that came with a template, or plain.
    """

    def __init__(
        self, checkpoint: str, tokenizer_dir: str | None, base: str | None, model_name: str | None, options: LoadOptions
    ) -> None:
        self.folder = find_model(checkpoint, "checkpoint", options, model_name)
        self._saved = SavedModel(self.folder, base, options)
        self.backend = self._saved.spec.backend
        self.tokenizer = Tokenizer.from_name(tokenizer_dir or str(self.folder))
        is_chat_model = self.tokenizer.chat_template and not (self.folder / MANIFEST_FILE).exists()
        self._prompts = PromptSettings.from_checkpoint(self.folder)
        self.prompt_style = self._prompts.style or ("chat" if is_chat_model else "plain")
        self._module: CausalLM | None = None
        self._checksum = layout.manifest_of(self.folder).get("checksum")

    @preserve_process_state()
    def module(self, max_seq_length: int | None = None) -> CausalLM:
        """The `nn.Module`, in evaluation mode and on a GPU if there is one. It maps token ids to logits."""
        length = self._saved.spec.sample_length(max_seq_length)
        if self._module is None:
            self._follow_checkpoint()
            device, dtype = torch.device("cpu"), torch.float32
            if count_gpus():
                device = torch.device("cuda")
                size = 4 * self._saved.parameter_count()
                dtype = torch.bfloat16 if size > FP32_SHARE * torch.cuda.mem_get_info()[0] else dtype
            self._module = self._saved.load(length, device, dtype)
        self._module.max_seq_length = length
        return self._module

    def generate(
        self,
        prompt: str = "",
        *,
        input: str = "",
        system: str = "",
        prompt_style: str | None = None,
        max_new_tokens: int = 200,
        temperature: float = 0.8,
        top_k: int = 50,
        top_p: float = 1.0,
        seed: int = 42,
    ) -> str:
        """The reply to the prompt, or in the plain style the prompt with its continuation."""
        _check_range(1, math.inf, max_new_tokens=max_new_tokens, top_k=top_k)
        _check_range(0, math.inf, temperature=temperature, seed=seed)
        _check_range(0, 1, top_p=top_p)
        tokenizer = self.tokenizer
        template = self._template(prompt_style)
        ids = encode_prompt(template, template.prompt(prompt, input, system)) or [tokenizer.eos_id]
        length = len(ids) + max_new_tokens
        model = self.module(min(self._saved.spec.context_length or length, length))
        tokenizer.check_token_id(max(ids), model.vocab_size)
        stop_ids = generation_settings(self._saved, template)["eos_token_id"]
        sampling = Sampling(tuple(stop_ids), temperature, top_k, top_p)
        new = generate(model, ids, max_new_tokens, sampling, vocab_size=tokenizer.vocab_size, seed=seed)
        return tokenizer.decode(ids + new if template.style == "plain" else new)

    @preserve_process_state()
    def evaluate(
        self,
        data: str | Path | list[str] | ExampleArgs,
        *,
        part: str | None = None,
        max_samples: int | None = None,
        max_seq_length: int | None = None,
        micro_batch_size: int = 4,
        **data_options: Any,
    ) -> dict[str, Any]:
        """The metrics of `optimist evaluate --json` on a file, folder or glob. `split="95,5"` is `--data.split`."""
        _check_range(
            1, math.inf, max_samples=max_samples, max_seq_length=max_seq_length, micro_batch_size=micro_batch_size
        )
        if not isinstance(data, ExampleArgs):
            data = evaluation_data(read_overrides({"data": {"path": data, **data_options}}))
        elif data_options:
            raise UsageError(f"{min(data_options)} cannot apply: set it in the ExampleArgs.")
        if part not in (None, "val", "test"):
            raise UsageError(f"part is {part!r}. It must be val or test, and needs a split.")
        if data.split_by is None and (self.folder / MANIFEST_FILE).exists():  # so that the part is the one it held out
            data = dataclasses.replace(data, split_by=read_saved_arguments(self.folder)["data"].get("split_by"))
        length = self._saved.spec.sample_length(max_seq_length)
        samples = load_samples(ExampleLoader(ExampleEncoder(data, self.tokenizer, length, self._prompts)), part)
        model = self.module(samples.longest(with_scoring=True))
        self.tokenizer.check_token_id(samples.max_token_id(), model.vocab_size)
        return measure(model, samples, samples.multiple_choice(), max_samples, micro_batch_size)

    @preserve_process_state()
    def evaluate_tasks(
        self,
        tasks: str | list[str],
        *,
        include_path: str | Path | None = None,
        limit: int | None = None,
        num_fewshot: int | None = None,
        apply_chat_template: bool = False,
        max_seq_length: int | None = None,
    ) -> dict[str, Any]:
        """What lm-evaluation-harness's `simple_evaluate` returns, whose options these are. It needs the extra eval."""
        from optimist.model.harness import HarnessModel, Tasks

        _check_range(1, math.inf, limit=limit, max_seq_length=max_seq_length)
        found = Tasks(split_names(tasks), None if include_path is None else str(include_path))
        found.load()
        template = self._template()
        if apply_chat_template and not (self.tokenizer.chat_template or template.style == "chat"):
            raise UsageError("apply_chat_template cannot apply: the model has no chat template.")
        model = self.module(max_seq_length or self._saved.spec.context_length)
        adapter = HarnessModel(model, self.tokenizer, default_sampling(self._saved, template), template.chat.render)
        return found.run(adapter, limit=limit, num_fewshot=num_fewshot, apply_chat_template=apply_chat_template)

    def chat(
        self,
        *,
        system: str = "",
        prompt_style: str | None = None,
        max_new_tokens: int = 512,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 42,
    ) -> Chat:
        """Starts a conversation. Sampling defaults to the model's generation settings, or else to `generate`'s."""
        _check_range(1, math.inf, max_new_tokens=max_new_tokens, top_k=top_k)
        _check_range(0, math.inf, temperature=temperature, seed=seed)
        _check_range(0, 1, top_p=top_p)
        is_given = prompt_style not in (None, "auto")
        template = self._template(prompt_style if is_given else self._prompts.dialogue_style(self.tokenizer))
        if template.style == "plain":
            console.warn("this model was not tuned on chats or instructions, so it will only continue your text.")
        given: dict[str, Any] = dict(temperature=temperature, top_k=top_k, top_p=top_p)
        sampling = dataclasses.replace(
            default_sampling(self._saved, template),
            **{name: value for name, value in given.items() if value is not None},
        )
        return Chat(self.module(self._saved.spec.context_length), template, sampling, system, max_new_tokens, seed)

    @preserve_process_state()
    def export(self, out_dir: str | Path, format: str = "transformers", dtype: str | None = None) -> Path:
        """Writes into a folder for transformers, peft or litgpt, or a file for gguf. All but peft merge an adapter.

        `dtype` defaults to float32. For gguf it is f16, bf16, q8_0 or f32, and defaults to f16.
        """
        check_export(Path(out_dir), format, dtype)
        target = Path(out_dir).expanduser().resolve()
        self._follow_checkpoint()
        if format == "gguf":
            if not importlib.util.find_spec("gguf"):
                raise UsageError("--format gguf needs the package gguf: pip install 'optimist[gguf]'")
            from optimist.export.gguf.writer import export_gguf

            export_gguf(self._saved, self._template(), target, GGUF_DTYPES[dtype or "f16"])
        else:
            from optimist.export.folder import export_checkpoint  # it imports transformers, which takes seconds

            export_checkpoint(self._saved, self._template(), target, format, dtype or "float32")
        return target

    def _follow_checkpoint(self) -> None:
        """Its run may have gone on since it was loaded, and given its name to other weights."""
        if layout.manifest_of(self.folder).get("checksum") == self._checksum:
            return
        places = places_in_its_run(str(self.folder.resolve()))
        moved = next((place for place in places if layout.manifest_of(place).get("checksum") == self._checksum), None)
        if moved is None:
            raise UsageError(f"{self.folder} has been replaced or deleted since it was loaded. Load it again.")
        self.folder, self._saved = moved, dataclasses.replace(self._saved, folder=moved)

    def _template(self, style: str | None = None) -> PromptTemplate:
        return PromptTemplate(
            self.tokenizer, self.prompt_style if style in (None, "auto") else str(style), self._prompts
        )


def _check_range(low: float, high: float, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not low <= value <= high:
            limits = f"from {low} to {high}" if high < math.inf else f"at least {low}"
            raise UsageError(f"{name} is {value}, but must be {limits}.", name)
