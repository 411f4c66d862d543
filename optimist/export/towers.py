"""The parts of a multimodal model that are not trained, such as its vision tower. They are taken from its source."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from args import UsageError
from optimist.export.request import ExportRequest
from optimist.model.hf.weights import decoder_names
from optimist.model.loading import locating
from optimist.model.loading.checkpoints import MODEL_FILES
from optimist.model.loading.mapped import MappedPages
from optimist.model.loading.state_dict import load_tensors
from optimist.model.spec import Origin
from optimist.utils import console, files

_MAY_CHANGE = ("vocab_size", "tie_word_embeddings", "max_position_embeddings")


@dataclass(frozen=True)
class OtherTowers:
    folder: Path
    source: dict[str, Any]
    tensors: dict[str, Tensor]

    @classmethod
    def find(cls, request: ExportRequest) -> "OtherTowers | None":
        """None for a text model, and for a format or a user that wants the decoder alone."""
        saved = request.saved
        origin = saved.spec.origin
        if not saved.spec.is_text_tower or request.text_only or request.form == "peft":
            return None
        if request.form != "transformers" or not origin.name or request.has_own_weights:
            console.say("Of this multimodal model, the export has only the text decoder.")
            return None
        try:
            folder = locating.locate_files(saved.base or origin.name, "its source", saved.options)
            folder, paths = locating.download_weights(saved.base or origin.name, folder, "its source", MODEL_FILES)
            if Origin.from_checkpoint(folder).config != origin.config:
                raise UsageError(f"its source: {origin.name} now holds another model.")
        except UsageError as error:
            raise UsageError(
                f"the other towers of this multimodal model are not in its checkpoint, so it needs {error} "
                "Restore that, or give --text_only to export the decoder alone."
            ) from error
        tensors = {name: each for path in paths for name, each in load_tensors(path).items()}
        has_others = len(decoder_names(tensors, "model")) < len(tensors)
        return cls(folder, origin.config, tensors) if has_others else None

    def config(self, decoder: dict[str, Any], dtype: str) -> dict[str, Any]:
        """The source's config.json, with what a run may have changed in the `decoder`'s."""
        decoder = decoder.get("text_config") or decoder
        changes = {key: decoder[key] for key in _MAY_CHANGE if key in decoder}
        whole: dict[str, Any] = _with_dtype(self.source, dtype) | {"dtype": dtype}
        if "text_config" not in whole:
            return whole | changes
        whole["text_config"] |= changes
        return whole | {key: value for key, value in changes.items() if key in whole or key == "tie_word_embeddings"}

    def with_decoder(self, decoder: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        """All tensors, under the source's names."""
        renamed = decoder_names(self.tensors, "model")
        in_source = {own: name for name, own in renamed.items()}
        example = next(own for own in in_source if own.startswith("model."))
        prefix = in_source[example].removesuffix(example.removeprefix("model."))
        for name, tensor in decoder:
            name = decoder_names([name], "model").get(name, name)  # Qwen3.5's decoder is saved as a part even alone
            if name.startswith("model."):
                yield in_source.get(name, prefix + name.removeprefix("model.")), tensor
            else:  # a head that the run has untied is new
                yield in_source.get(name, "language_model." * prefix.startswith("language_model.") + name), tensor
        pages = MappedPages(self.tensors.values())
        for name, tensor in self.tensors.items():
            if name not in renamed:
                yield name, tensor.to(dtype) if tensor.is_floating_point() else tensor
                pages.drop()

    def copy_processor(self, target: Path) -> None:
        """With the names by which it asks the tokenizer for tokens such as the image's."""
        for path in self.folder.glob("*processor_config.json"):
            shutil.copyfile(path, target / path.name)
        if (self.folder / "tokenizer_config.json").exists():
            theirs, ours = (files.read_json(folder / "tokenizer_config.json") for folder in (self.folder, target))
            wanted = ("_token", "extra_special_tokens", "model_specific_special_tokens", "processor_class")
            kept = {key: value for key, value in theirs.items() if key.endswith(wanted) and not key.startswith("add_")}
            files.write_json(target / "tokenizer_config.json", kept | ours)


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Also in its parts. The path that it was last loaded from is left out."""
    return {
        key: _with_dtype(value, dtype)
        if isinstance(value, dict)
        else dtype
        if key in ("dtype", "torch_dtype")
        else value
        for key, value in config.items()
        if key != "_name_or_path"
    }
