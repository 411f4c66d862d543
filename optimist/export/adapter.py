"""`export --format peft`: one adapter on the public base, also where one adapter was trained on top of another."""

import dataclasses
import shutil
from contextlib import suppress
from pathlib import Path

import torch

from args import UsageError
from optimist.data.tokenizer import Tokenizer, has_tokenizer
from optimist.export import readback
from optimist.export.request import ExportRequest
from optimist.export.stacking import CannotStackError, stack_adapters
from optimist.export.verification import ExportCheck, ExportMismatchError
from optimist.model.adapters.lora import PEFT_CONFIG_FILE, PEFT_WEIGHTS_FILE, Adapter
from optimist.model.loading import checkpoints, locating, weight_files
from optimist.model.loading.backends import has_spec
from optimist.model.loading.saved_model import SavedModel
from optimist.model.loading.state_dict import WeightSource, load_tensors, save_safetensors
from optimist.model.spec import Origin
from optimist.storage.publishing import BASE_FOLDER, check_target_folder
from optimist.utils import console, files


def export_adapter(request: ExportRequest, check: ExportCheck, staging: Path, must_be_portable: bool) -> str:
    chain = [request.saved]
    while Adapter.from_checkpoint(folder := _base_of(chain[-1])[1]):
        chain.append(SavedModel(folder, None, request.saved.options))
    if chain[1:]:
        with suppress(CannotStackError, ExportMismatchError):
            result = _export_chain(request, chain, check, staging, must_be_portable)
            console.say(f"It is the sum of {len(chain)} adapters, each of which was trained on top of the last.")
            return result
        console.say(
            "peft has no one adapter for what these runs trained, so the earlier ones are merged into its base."
        )
        shutil.rmtree(staging / BASE_FOLDER, ignore_errors=True)
    return _export_chain(request, chain[:1], check, staging, must_be_portable)


def _export_chain(
    request: ExportRequest, chain: list[SavedModel], check: ExportCheck, staging: Path, must_be_portable: bool
) -> str:
    """`chain` has the adapters, from the last that was trained."""
    options = request.saved.options
    base_name, base = _base_of(chain[-1])
    if must_be_portable and Path(base_name).is_absolute():
        raise UsageError("this adapter's base is not on the Hub, so no one could load it there. Push it merged.")
    if has_spec(base):
        check_target_folder(request.target, with_base=True)
    folders = [staging / f"adapter-{number}" for number in range(len(chain))]
    try:
        for saved, folder in zip(chain, folders, strict=True):
            assert saved.adapter
            folder.mkdir()
            base_config = {} if has_spec(base) else Origin.from_checkpoint(base).config
            saved.spec.save_for_peft(saved.source, saved.adapter, base_name, folder, base_config)
        stack_adapters(
            [(each.adapter, folder) for each, folder in zip(chain, folders, strict=True) if each.adapter], staging
        )
    finally:
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    if has_spec(base):
        base = _export_base(SavedModel(base, None, options), staging, request.target)

    expected = check.logits(chain[0].spec, _unquantized(chain), chain[0].adapter)
    found = readback.transformers_logits(base, check.ids, options, staging, staging, expected.size(-1))
    check.compare(found, expected, "peft")
    if request.dtype not in (None, "float32"):
        tensors = load_tensors(staging / PEFT_WEIGHTS_FILE)
        tensors = {name: tensor.to(getattr(torch, str(request.dtype)), copy=True) for name, tensor in tensors.items()}
        save_safetensors(tensors, staging / PEFT_WEIGHTS_FILE)
        with console.muted():
            found = readback.transformers_logits(base, check.ids, options, staging, staging, expected.size(-1))
        if not found.isfinite().all():
            raise UsageError(f"the adapter is not finite as {request.dtype}. Try --dtype bfloat16 or float32.")
    if method := next(filter(None, (each.source.quantize for each in chain)), None):
        console.warn(f"the adapter was trained on {method} weights, and fits those best.")
    return check.report(found, expected, "with peft")


def _base_of(saved: SavedModel) -> tuple[str, Path]:
    assert saved.adapter
    name = saved.base or checkpoints.locate_base(saved.folder, saved.adapter, saved.options)
    name = locating.pinned(name, saved.options)
    return name, locating.locate_files(name, "its base", saved.options)


def _unquantized(chain: list[SavedModel]) -> WeightSource:
    """The first one's weights as peft will have them, on a base that is not quantized."""
    source = dataclasses.replace(chain[0].source, quantize=None)
    if not any(each.source.quantize for each in chain[1:]):
        return source
    inner = chain[1]
    if inner.adapter is None or inner.spec.backend != chain[0].spec.backend:
        raise CannotStackError
    adapter = dataclasses.replace(inner.adapter, quantize=None)
    return dataclasses.replace(source, weights=inner.spec.merged_weights(_unquantized(chain[1:]), adapter))


def _export_base(saved: SavedModel, staging: Path, target: Path) -> Path:
    """peft cannot load a checkpoint, and its run may replace it. So the adapter gets a base of its own."""
    folder = staging / BASE_FOLDER
    folder.mkdir()
    if has_tokenizer(saved.folder):
        Tokenizer(saved.folder).save(folder)
    saved.spec.save_transformers_config(torch.float32, folder)
    tensors = saved.spec.transformers_tensors(saved.merged_weights())
    weight_files.save_for_transformers(
        ((name, t.float() if t.is_floating_point() else t) for name, t in tensors), folder
    )
    settings = files.read_json(staging / PEFT_CONFIG_FILE)
    settings |= {"base_model_name_or_path": str(target / BASE_FOLDER), "revision": None}
    files.write_json(staging / PEFT_CONFIG_FILE, settings)
    size = sum(path.stat().st_size for path in folder.iterdir())
    console.say(
        f"Its base is a checkpoint, so a copy for transformers goes in {target / BASE_FOLDER}: {size / 1e6:,.1f} MB."
    )
    return folder
