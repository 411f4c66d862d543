"""The CUDA branches on an emulated GPU, against the CPU. A new feature adds its command line to one of the tables."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
from conftest import finish, instructions, losses, questions, records, sentences, write_jsonl, write_rows
from helpers import LORA, ONE_STEP

from optimist.cli.main import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or bool(torch.version.cuda), reason="it needs a CPU build on Linux"),
]
HERE = Path(__file__).parent
PRETRAIN = "pretrain --config tiny.yaml --train.max_steps 4 --train.global_batch_size 4 --train.micro_batch_size 2"
FINETUNE = "finetune --train.max_steps 4 --train.global_batch_size 4 --train.micro_batch_size 2 --logger_name none"
FINETUNE += (
    " --optim.learning_rate 1e-3 --eval.max_new_tokens 2 --eval.interval 4 --data.split 4,1 --data.prompt_style plain"
)
SFT, DPO = f"{FINETUNE} --data.path rows.jsonl", f"{FINETUNE} --data.path pairs.jsonl --objective.name dpo"
OTHER = "--model_backend transformers"
STAGES = '[{"path":"a.jsonl","weight":1},{"path":"b.jsonl","weight":{"0.5":3}}]'
T4 = {"capability": [7, 5]}

RUNS = {
    "omuon": f"{PRETRAIN} --optim.name omuon",
    "osoap": f"{PRETRAIN} --optim.name osoap --guard.enabled --train.activation_checkpointing",
    "window": f"{PRETRAIN} --model_name gemma3_text --model_config null --optim.name adamw",
    "window, transformers": f"{PRETRAIN} --model_name gemma3_text --model_config null --optim.name adamw {OTHER}",
    "full": f"{SFT} --checkpoint_dir gemma3_text",
    "lora": f"{SFT} --checkpoint_dir llama {LORA} --data.special_tokens <x>",
    "lora, transformers": f"{SFT} --checkpoint_dir gemma3_text {LORA} {OTHER}",
    "experts": f"{SFT} --checkpoint_dir qwen3_moe",
    "questions": f"{FINETUNE} --checkpoint_dir llama --data.path questions.jsonl --data.prompt_style auto",
    "dpo": f"{DPO} --checkpoint_dir llama",
    "dpo, lora": f"{DPO} --checkpoint_dir llama {LORA} {OTHER}",
    "simpo": f"{DPO} --checkpoint_dir llama --objective.name simpo",
    "masks": f"{PRETRAIN} --data.mask_documents true --train.z_loss 1e-3 --model_config.norm_qk true",
    "masks, transformers": f"{PRETRAIN} --data.mask_documents true {OTHER}",
    "stages": f"{PRETRAIN} --data.path {STAGES}",
    "native experts": f"{PRETRAIN} --model_config.n_expert 4",
    "yarn": f"{SFT} --checkpoint_dir llama --train.max_seq_length 4096 --rope_scaling yarn",
    "distill": f"{SFT} --checkpoint_dir llama --objective.name distill --objective.teacher gemma3_text",
}
GRPO = f"{SFT} --checkpoint_dir llama --objective.name grpo --objective.rewards pattern --objective.pattern [a-z]"
GRPO += " --objective.max_new_tokens 4 --objective.mask_truncated false --objective.beta 0.1"
GENERATE = "generate llama --data.path rows.jsonl --max_new_tokens 3 --temperature 0 --precision 32-true"
COMMANDS = {name: dict(words=f"{words} --out_dir gpu/{index}") for index, (name, words) in enumerate(RUNS.items())}
COMMANDS |= {
    "t4": dict(words=f"{RUNS['lora, transformers']} --out_dir gpu/t4 --loss_scale.initial 1024", card=T4),
    "fp32": dict(words=f"{RUNS['full']} --out_dir gpu/fp32 --precision 32-true"),
    "stop": dict(words=f"{RUNS['omuon']} --out_dir gpu/parts {ONE_STEP}"),
    "resume": dict(words="pretrain --out_dir gpu/parts --resume true"),
    "diverge": dict(words=f"{PRETRAIN} --optim.name adamw --optim.learning_rate 1e39 --out_dir gpu/diverge"),
    "probe": dict(
        words=f"{RUNS['lora']} --out_dir gpu/probe --train.micro_batch_size auto --train.global_batch_size 16",
        card={"largest_tensor": 250_000},
    ),
    "no flash": dict(
        words=f"{RUNS['full']} --out_dir gpu/no-flash", patches={"optimist.model.attention._flash_kernel": None}
    ),
    "no triton": dict(
        words=f"{RUNS['omuon']} --out_dir gpu/no-triton --compile true",
        patches={"optimist.train.build.why_compiling_fails": "no Triton"},
    ),
    "generate": dict(words=f"{GENERATE} --out gpu/native.jsonl"),
    "generate, transformers": dict(words=f"{GENERATE} --out gpu/transformers.jsonl {OTHER}"),
    "chat": dict(words="chat gpu/5 --max_new_tokens 3", stdin="Hi\nMore\n"),
    "evaluate": dict(words="evaluate gpu/6 --baseline base --eval.max_samples 2 --json"),
    "bf16 activations": dict(words=f"{RUNS['lora']} --out_dir gpu/bf16 --bf16_activations true"),
    "extend": dict(words="pretrain --resume gpu/0 --out_dir gpu/long --train.max_seq_length 64"),
    "average": dict(words="average gpu/0 gpu/parts --out_dir gpu/mean"),
    "export": dict(words="export gpu/5 gpu/exported"),
    "grpo": dict(words=f"{GRPO} --out_dir gpu/grpo --precision 32-true"),
    "grpo, lora": dict(words=f"{GRPO} --out_dir gpu/grpo-lora {LORA} {OTHER}"),
    "on policy": dict(
        words=f"{RUNS['distill']} --out_dir gpu/on-policy --objective.on_policy true --objective.max_new_tokens 4"
    ),
}
ON_TWO = {
    "ddp": RUNS["osoap"],
    "ddp, dpo": RUNS["dpo, lora"],
    "fsdp": f"{RUNS['omuon']} --strategy fsdp",
    "pipeline": f"{RUNS['omuon']} --pipeline_parallel 2",
    "tensor": f"{RUNS['masks']} --tensor_parallel 2",
    "context": f"{RUNS['masks']} --context_parallel 2",
    "context, fsdp": f"{RUNS['lora']} --context_parallel 2 --strategy fsdp",
    "distill, fsdp": f"{RUNS['distill']} --strategy fsdp",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny, own_cache):
    folder = tmp_path_factory.mktemp("gpu")
    root = Path(torch.__file__).parent
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
    command = ["g++", "-std=c++20", "-shared", "-fPIC", HERE / "device_guard.cpp", "-o", folder / "guard.so", *flags]
    subprocess.run(command, check=True)
    for name in ("llama", "gemma3_text", "qwen3_moe"):
        tiny_models.build(name, folder / name)
    (folder / "tiny.yaml").write_text(tiny.read_text())
    for seed, name in enumerate("ab"):
        write_jsonl(folder / f"{name}.jsonl", sentences(40, seed))
    rows = instructions(25)
    write_rows(folder / "rows.jsonl", rows)
    write_rows(folder / "questions.jsonl", questions(25))
    pairs = [dict(prompt=row["instruction"], chosen=row["output"], rejected="No.") for row in rows]
    write_rows(folder / "pairs.jsonl", pairs)
    return folder


def emulate(folder, name, commands, launcher=()):
    listed = {key: command | {"words": command["words"].split()} for key, command in commands.items()}
    (folder / f"{name}.json").write_text(json.dumps(listed))
    words = [HERE / "emulated_commands.py", f"{name}.json", f"{name}-results.json"]
    options = dict(cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    finish(subprocess.Popen([sys.executable, *launcher, *words], **options))
    return json.loads((folder / f"{name}-results.json").read_text())


def on_the_cpu(words):
    out = f"cpu/{list(RUNS.values()).index(words)}"
    if not Path(out).exists():
        assert main([*words.split(), "--out_dir", out]) == 0
    return out


def assert_same_losses(run, words, tolerance=0.03):
    for name in ("loss", "val_loss"):
        found, expected = ([loss or 0 for loss in losses(each, name)] for each in (run, on_the_cpu(words)))
        assert found == pytest.approx(expected, abs=tolerance), (run, name)


def dtypes(result, operation):
    return {dtype for name, dtype, _ in result["calls"] if name == operation}


def test_one_gpu(folder):
    """One test, since the commands share a process that takes long to start."""
    results = emulate(folder, "one", COMMANDS)
    expected = {name: {"stop": 75, "diverge": 1, "no triton": 2}.get(name, 0) for name in COMMANDS}
    failed = {
        name: (each["status"], each["output"]) for name, each in results.items() if each["status"] != expected[name]
    }
    assert not failed
    assert {name: results[name]["waits"] for name in (*RUNS, "t4") if len(results[name]["waits"]) != 1} == {}

    for name in ("window", "window, transformers", "full", "lora", "lora, transformers", "dpo", "dpo, lora", "masks"):
        assert dtypes(results[name], "_varlen_attn") == {"torch.bfloat16"}, name
    assert not any(dtypes(results[name], "_varlen_attn") for name in ("t4", "fp32", "no flash"))
    assert "flash attention does not work" in results["no flash"]["output"]
    assert dtypes(results["experts"], "_grouped_mm") == dtypes(results["chat"], "mm") == {"torch.bfloat16"}
    assert dtypes(results["native experts"], "_grouped_mm") == {"torch.bfloat16"}
    assert "torch.float16" in dtypes(results["t4"], "mm")
    assert "at step 1, the update" in results["diverge"]["output"] and "no Triton" in results["no triton"]["output"]

    with contextlib.chdir(folder):
        for index, words in enumerate(RUNS.values()):
            assert_same_losses(f"gpu/{index}", words)
        assert_same_losses("gpu/t4", RUNS["lora, transformers"])
        assert_same_losses("gpu/bf16", RUNS["lora"])
        assert_same_losses("gpu/no-flash", RUNS["full"])
        assert_same_losses("gpu/fp32", RUNS["full"], 1e-4)
        assert main([*GRPO.split(), "--out_dir", "cpu/grpo"]) == 0
        assert losses("gpu/grpo", "reward") == losses("cpu/grpo", "reward") and any(losses("cpu/grpo", "kl"))
        assert losses("gpu/grpo", "grad_norm")[1:] == pytest.approx(losses("cpu/grpo", "grad_norm")[1:], rel=1e-3)
        assert losses("gpu/parts") == losses("gpu/0") and losses("gpu/t4", "loss_scale") == [1024] * 4
        assert 1 < json.loads(Path("gpu/probe/final/checkpoint.json").read_text())["choices"]["micro_batch_size"] < 16
        assert "out_of_memory" not in Path("gpu/probe/events.jsonl").read_text()
        assert main([*GENERATE.split(), "--out", "cpu/replies.jsonl"]) == 0
        assert records("gpu/native.jsonl") == records("gpu/transformers.jsonl") == records("cpu/replies.jsonl")
        scored = json.JSONDecoder().raw_decode(
            results["evaluate"]["output"][results["evaluate"]["output"].index("{") :]
        )[0]
        assert scored["difference"] < 0


def test_two_gpus(folder):
    commands = {
        name: dict(words=f"{words} --out_dir two/{index}") for index, (name, words) in enumerate(ON_TWO.items())
    }
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    results = emulate(folder, "two", commands, launcher)
    assert not {name: (each["status"], each["output"]) for name, each in results.items() if each["status"]}
    for name in ("ddp", "ddp, dpo", "fsdp"):
        sums = [
            size
            for operation, dtype, size in results[name]["calls"]
            if (operation, dtype) == ("allreduce_", "torch.float64")
        ]
        assert (len(results[name]["waits"]), len(sums)) == (2, 2), (name, results[name]["waits"])
    with contextlib.chdir(folder):
        for index, words in enumerate(ON_TWO.values()):
            assert_same_losses(f"two/{index}", max(filter(words.startswith, RUNS.values()), key=len))
