"""LoRA on the transformers backend, through peft."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from args import LoraArgs, UsageError
from optimist.causal_lm import is_matrix
from optimist.model.adapters.lora import Adapter, initial_factor
from optimist.model.adapters.quantization import quiet_bitsandbytes
from optimist.model.hf.config import quiet, refusing
from optimist.model.hf.network import LINEAR_LAYERS, decoder_blocks, parameters_on_meta
from optimist.model.loading.state_dict import LazyStateDict
from optimist.utils import console

# What families call their layers. One that fuses several projections is listed under each.
_FUSED = "qkv|qkv_proj|c_attn|query_key_value|Wqkv|in_proj|in_proj_qkvz?"
_TARGETS = {
    "query": re.compile(rf"q|q_proj|q_[ab]_proj|q_attn|query|receptance|linear_x|{_FUSED}"),
    "key": re.compile(rf"k|k_proj|key|kv_proj|kv_a_proj_with_mqa|kv_b_proj|{_FUSED}"),
    "value": re.compile(rf"v|v_proj|value|kv_proj|kv_a_proj_with_mqa|kv_b_proj|{_FUSED}"),
    "projection": re.compile("o_proj|out_proj|c_proj|dense|output|linear_out"),
}
_IN_MLP = re.compile(r"(^|\.)(\w*mlp\w*|ffn|feed_forward|\w*moe\w*|fc[12]|intermediate|\d+\.output)(\.|$)")
_ROUTER = re.compile(r"(^|\.)(gate|router\w*|shared_expert_gate)(\.|$)")


def import_peft() -> Any:
    with quiet(), quiet_bitsandbytes():
        import peft

    return peft


def block_layers(network: Any, bypassed: Collection[str]) -> set[str]:
    """The weights of the blocks' linear layers that can be adapted or quantized. Routers and shared ones cannot."""
    in_blocks = {*decoder_blocks(network).modules()}
    uses = Counter(param for _, param in network.named_parameters(remove_duplicate=False))
    layers = ((path, module) for path, module in network.named_modules() if isinstance(module, LINEAR_LAYERS))
    return {
        f"{path}.weight"
        for path, module in layers
        if module in in_blocks and uses[module.weight] == 1 and not (path in bypassed or _ROUTER.search(path))
    }


def fused_experts(network: Any) -> list[str]:
    """The parameters that each hold one matrix of all the experts."""
    owners = ((name, network.get_submodule(name.rpartition(".")[0]), p) for name, p in network.named_parameters())
    return [
        name
        for name, owner, param in owners
        if param.ndim == 3 and is_matrix(owner, name, param) and "expert" in f"{name} {type(owner).__name__}".lower()
    ]


def lora_settings(network: Any, bypassed: Collection[str], args: LoraArgs, token_ids: list[int]) -> dict[str, Any]:
    """The fields of peft's `LoraConfig`."""
    paths = {module: path for path, module in network.named_modules()}
    layers = sorted(name.removesuffix(".weight") for name in block_layers(network, bypassed))
    if "mamba" in network.config.model_type or network.config.model_type in ("falcon_h1", "nemotron_h"):
        layers = [path for path in layers if not path.endswith(".out_proj")]  # the GPU kernel bypasses it
    found = {"mlp": [path for path in layers if _IN_MLP.search(path)], "head": [paths[network.get_output_embeddings()]]}
    for target, pattern in _TARGETS.items():
        found[target] = [p for p in layers if p not in found["mlp"] and pattern.fullmatch(p.rpartition(".")[2])]
    experts = fused_experts(network) if args.mlp else []
    asked = [target for target in found if getattr(args, target)]
    is_everything = all(args.block_targets().values())  # also the layers of a family that have none of those names
    modules = sorted({*(path for target in asked for path in found[target]), *(layers if is_everything else ())})
    name = type(network).__name__
    absent = [t for t in asked if not (found[t] or (t == "mlp" and experts))]
    if not (modules or experts):
        others = ", ".join(f"lora.{target}" for target in found if found[target])
        raise UsageError(f"{name} has no layers for lora.{' or lora.'.join(asked)}. Set one of {others}.", "lora.r")
    if absent and not is_everything:
        console.warn(f"{name} has no layers for lora.{' or lora.'.join(absent)}.")
    if experts and args.dropout:
        raise UsageError(
            f"lora.dropout cannot apply to the fused experts of {name}. Unset it, or give --lora.mlp false."
        )

    settings = {"r": args.r, "lora_alpha": args.alpha, "lora_dropout": args.dropout, "target_modules": modules}
    settings["fan_in_fan_out"] = any(not isinstance(network.get_submodule(path), nn.Linear) for path in modules)
    if experts:
        settings["target_parameters"] = experts
    if token_ids:
        embedding, head = network.get_input_embeddings(), network.get_output_embeddings()
        # peft follows a tie itself, and an adapter on the head already changes its rows.
        tables = [embedding] if args.head or head.weight is embedding.weight else [embedding, head]
        settings["trainable_token_indices"] = {paths[table]: token_ids for table in tables}
    return settings


def check_settings(settings: dict[str, Any], name: str) -> None:
    fix = "Merge it into its base with peft, and name the result."
    if settings.get("peft_type") != "LORA":
        raise UsageError(f"{name} is a PEFT adapter of type {settings.get('peft_type')}, not LoRA. {fix}")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise UsageError(f"{name} is an adapter for {settings['task_type']}, not for a causal language model.")
    if settings.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"):
        raise UsageError(f"{name} was initialized with {settings['init_lora_weights']}, which changes the base. {fix}")
    for key in ("layer_replication", "alora_invocation_tokens", "megatron_config", "arrow_config"):
        if settings.get(key):
            raise UsageError(f"{name} sets {key}, which is not supported. {fix}")


def inject(network: Any, adapter: Adapter) -> Any:
    """Freezes the network, and adds the adapter's layers on the meta device. Returns the `PeftModel`."""
    peft = import_peft()
    settings = {"peft_type": "LORA", **(adapter.peft or {})}
    check_settings(settings, "the adapter")  # some of them name a module to import
    failure = f"peft cannot adapt {type(network).__name__}"
    with refusing(failure), quiet_bitsandbytes(), parameters_on_meta(), torch.random.fork_rng([]):
        config = peft.LoraConfig.from_peft_type(**settings)
        config.inference_mode = False
        config.task_type = "CAUSAL_LM"
        return peft.get_peft_model(network, config, low_cpu_mem_usage=True)


def initial_value(name: str, shape: torch.Size, seed: int, base: LazyStateDict, adapter: Adapter | None) -> Tensor:
    """Of a new adapter's parameter, such that training starts from the base model."""
    path, is_token_rows, _ = name.partition(".token_adapter.")
    if adapter and is_token_rows:
        return base.read(f"{path}.weight")[sorted(adapter.tokens)]
    return initial_factor(name, shape, seed)
