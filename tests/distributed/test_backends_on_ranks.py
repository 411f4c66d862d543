"""The transformers backend, added tokens and a factory's model, on two ranks against one."""

from pathlib import Path

import pytest
import torch
import yaml
from conftest import ROOT, assert_same_run, instructions, weights
from helpers import LORA, ONE_STEP, assert_agree, on_ranks
from model_helpers import build

TOKENS = '--data.special_tokens ["cat","<new>"]'
RUNS = {
    "experts": "--checkpoint_dir gpt_oss --optim.name omuon",
    "expert-adapters": f"--checkpoint_dir gpt_oss {LORA} --lora.mlp --lora.head",
    "shared-blocks": "--checkpoint_dir zamba2 --optim.name sgd --train.activation_checkpointing",
    "tied-rows": f"--checkpoint_dir cohere {LORA} {TOKENS}",
    "native-rows": f"--checkpoint_dir gemma2 {LORA} {TOKENS}",
    "native-experts": "--checkpoint_dir mixtral --model_backend native --optim.name sgd",
}
PRETRAINING = {
    "from-config": "--model_name cohere --model_config null --optim.name sgd",
    "factory": f"--model_factory {ROOT / 'examples/factory.py'}:make_model --optim.name sgd",
}


@pytest.mark.slow
def test_ddp_and_fsdp_agree_with_one_process_and_resume_exactly(optimist, tiny):
    rows = [{"prompt": row["instruction"], "completion": row["output"]} for row in instructions(9)]
    for model_type in ("gpt_oss", "zamba2", "cohere", "gemma2", "mixtral"):
        build(model_type, model_type, rows)
    common = {"train": {"global_batch_size": 3, "micro_batch_size": 1, "max_steps": 3, "lr_warmup_steps": 0}}
    common |= {"optim": {"learning_rate": 0.003}, "eval": {"max_new_tokens": 0}, "logger_name": "none"}
    Path("finetune.yaml").write_text(yaml.safe_dump(common | {"data": {"path": "rows.jsonl", "split": "7,2"}}))
    Path("pretrain.yaml").write_text(yaml.safe_dump(common | {"data": {"path": str(tiny.with_name("corpus.jsonl"))}}))
    runs = {name: f"--config finetune.yaml {flags}" for name, flags in RUNS.items()}
    runs |= {name: f"--config pretrain.yaml --train.max_seq_length 16 {flags}" for name, flags in PRETRAINING.items()}

    launches = []
    for name, flags in runs.items():
        optimist("finetune" if name in RUNS else "pretrain", "--out_dir", name, *flags.split())
        launches += [(f"{name}-{strategy}", f"{flags} --strategy {strategy}") for strategy in ("ddp", "fsdp")]
        launches += [(f"{name}-parts", f"{flags} --strategy fsdp {more}") for more in (ONE_STEP, "--resume true")]
    launches.append(("4-bit", f"{runs['expert-adapters']} --quantize bnb.nf4"))
    optimist("finetune", "--out_dir", "4-bit-alone", *launches[-1][1].split())
    on_ranks(2, tiny, launches)

    assert_agree("4-bit", "4-bit-alone")
    for name in runs:
        assert_agree(name, f"{name}-ddp")
        assert_agree(name, f"{name}-fsdp")
        assert_same_run(f"{name}-fsdp", f"{name}-parts")
    tied = weights("from-config-fsdp")
    assert torch.equal(tied["lm_head.weight"], tied["model.embed_tokens.weight"])
    for name in ("experts", "expert-adapters", "tied-rows"):
        assert "logit gap" in optimist("export", f"{name}-parts/step-00000001", f"{name}-export")
