"""A checkpoint with its tokenizer and its prompt style. The commands on a trained model build on it."""

import dataclasses
from collections.abc import Sequence

import torch

from args import UsageError
from optim.products import has_onednn
from optimist.causal_lm import CausalLM
from optimist.config.options import PRECISIONS
from optimist.data.finetune.templates import PromptSettings, PromptTemplate
from optimist.data.tokenizer import Tokenizer
from optimist.distributed.topology import count_gpus, default_precision
from optimist.export.generation_settings import default_sampling
from optimist.model.adapters.bases import places_in_its_run
from optimist.model.built_in import BuiltInLM
from optimist.model.decoding import BATCH_SIZE, Decoder
from optimist.model.loading.backends import LoadOptions
from optimist.model.loading.checkpoints import find_model
from optimist.model.loading.locating import is_peft_adapter
from optimist.model.loading.saved_model import SavedModel
from optimist.model.native.onednn import use_onednn
from optimist.model.sampling import Sampling
from optimist.storage import layout
from optimist.storage.ownership import MANIFEST_FILE
from optimist.utils import cpu
from optimist.utils.process import preserve_process_state


class LoadedModel:
    def __init__(
        self,
        checkpoint: str,
        tokenizer_dir: str | None,
        base: str | None,
        model_name: str | None,
        options: LoadOptions,
        precision: str | None = None,
    ) -> None:
        self.name = checkpoint
        self.folder = find_model(checkpoint, "checkpoint", options, model_name, base)
        self.saved = SavedModel(self.folder, None if is_peft_adapter(self.folder) else base, options)
        self.backend = self.saved.spec.backend
        self.precision = precision
        self.tokenizer = Tokenizer.from_name(tokenizer_dir or str(self.folder))
        is_chat_model = self.tokenizer.chat_template and not (self.folder / MANIFEST_FILE).exists()
        self.prompts = PromptSettings.from_checkpoint(self.folder)
        self.prompt_style = self.prompts.style or ("chat" if is_chat_model else "plain")
        self._module: CausalLM | None = None
        self._checksum = layout.manifest_of(self.folder).get("checksum")

    @preserve_process_state()
    def module(self, max_seq_length: int | None = None) -> CausalLM:
        """The `nn.Module`, in evaluation mode and on a GPU if there is one. It maps token ids to logits."""
        length = self.saved.spec.sample_length(max_seq_length)
        if self._module is None:
            self.follow_checkpoint()
            device = torch.device("cuda" if count_gpus() else "cpu")
            self._module = self.saved.load(length, device, self._dtype(device))
            if (
                isinstance(self._module, BuiltInLM)
                and device.type == "cpu"
                and cpu.is_amd_with_avx512()
                and has_onednn()
            ):
                use_onednn([*self._module.blocks, self._module.output_layer()])
        self._module.max_seq_length = length
        return self._module

    def unload(self) -> None:
        """Frees the weights until they are next used."""
        self._module = None

    def decoder(self, tokens: int, batch_size: int | None = None) -> Decoder:
        """For sequences of up to that many tokens, as far as the model's context allows."""
        model = self.module(min(self.saved.spec.context_length or tokens, tokens))
        return Decoder(model, self.tokenizer.vocab_size, batch_size or BATCH_SIZE)

    def template(self, style: str | None = None) -> PromptTemplate:
        return PromptTemplate(
            self.tokenizer, self.prompt_style if style in (None, "auto") else str(style), self.prompts
        )

    def dialogue_template(self, style: str | None = None) -> PromptTemplate:
        """By default in the style in which the model has learned to answer."""
        return self.template(self.prompts.dialogue_style(self.tokenizer) if style in (None, "auto") else style)

    def sampling(self, templates: Sequence[PromptTemplate], samples: int = 1, **given: float | None) -> Sampling:
        """The model's own, with what is `given`. Asking for several samples, `top_k` or `top_p` means to sample."""
        chosen = {name: value for name, value in given.items() if value is not None}
        own = default_sampling(self.saved, templates[0], samples > 1 or bool(chosen))
        stop_ids = dict.fromkeys([*own.stop_ids, *(token for each in templates for token in sorted(each.stop_ids))])
        return dataclasses.replace(own, stop_ids=tuple(stop_ids), **chosen)  # type: ignore[arg-type]

    def follow_checkpoint(self) -> None:
        """Its run may have gone on since it was loaded, and given its name to other weights."""
        if layout.manifest_of(self.folder).get("checksum") == self._checksum:
            return
        places = places_in_its_run(str(self.folder.resolve()))
        moved = next((place for place in places if layout.manifest_of(place).get("checksum") == self._checksum), None)
        if moved is None:
            raise UsageError(f"{self.folder} has been replaced or deleted since it was loaded. Load it again.")
        self.folder, self.saved = moved, dataclasses.replace(self.saved, folder=moved)

    def _dtype(self, device: torch.device) -> torch.dtype:
        return getattr(torch, PRECISIONS[self.precision or default_precision(device.type)])
