"""Which backend runs a Hugging Face model, and that what config.json and the files say is what is trained."""

import copy
import dataclasses
import json
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from conftest import assert_same_run, losses, weights
from helpers import LORA, ONE_STEP, assert_agree
from model_helpers import ROWS, amend, build, first_and_last, loaded, loss_of

import optimist as api
from args import UsageError
from optimist.data.tokenizer import Tokenizer
from optimist.model.hf.forward import Runner
from optimist.model.loading.for_training import request_model

BACKENDS = ["native", "transformers"]


def change_weights(change, folder="model"):
    path = Path(folder, "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})


@pytest.mark.parametrize(("model_type", "folder"), [("llama", "taught-by-Gemma"), ("gpt_neox", "on-OLMo-mix")])
def test_a_folders_name_decides_nothing(finetune, optimist, model_type, folder):
    build(model_type, folder)
    assert f"Model     {folder}:" in finetune("run", LORA, folder)
    optimist("export", "run", "out")
    assert first_and_last("run") == (loss_of(loaded(folder), folder), loss_of(loaded("out"), folder))


def test_config_json_outranks_a_model_name_and_a_contradiction_is_refused(finetune, monkeypatch):
    import litgpt

    config = transformers.AutoConfig.from_pretrained(build("qwen3"))
    sizes = dict(n_layer=config.num_hidden_layers, n_head=4, n_query_groups=2, n_embd=64)
    monkeypatch.setitem(litgpt.config.name_to_config, "Qwen3-0.6B", litgpt.config.name_to_config["Qwen3-0.6B"] | sizes)
    finetune("run", "--model_name Qwen3-0.6B")
    assert first_and_last("run")[0] == loss_of(loaded("model"))
    assert "has n_layer 6, and the checkpoint" in finetune("other", "--model_name pythia-14m", status=2)


def test_auto_says_why_it_leaves_the_native_model_and_native_refuses(finetune):
    build("llama", rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=100.0))
    output = finetune("run")
    assert "not on the native one: its rope_type is dynamic" in output and "Backend   transformers" in output
    assert first_and_last("run")[0] == loss_of(loaded("model"))
    assert "its rope_type is dynamic" in finetune("other", "--model_backend native", status=2)
    with pytest.raises(UsageError, match="tensor_parallel needs the native"):
        api.plan(api.load_config("finetune", overrides={"checkpoint_dir": "model", "tensor_parallel": 2}))


def test_longrope_gives_each_example_the_factors_of_its_own_length(finetune, optimist):
    rope = dict(rope_type="longrope", rope_theta=100.0, short_factor=[1.5] * 8, long_factor=[9.0] * 8)
    build("phi3", rope_parameters=rope, original_max_position_embeddings=16)
    finetune("run", f"{LORA} --train.micro_batch_size 3")
    optimist("export", "run", "out")
    assert first_and_last("run") == (loss_of(loaded("model")), loss_of(loaded("out")))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_stored_head_is_kept_under_a_tied_flag(finetune, optimist, backend):
    build("llama", tie_word_embeddings=True)
    change_weights(lambda tensors: tensors.update({"lm_head.weight": 0.2 * torch.randn(320, 64)}))
    assert "the stored ones differ" in finetune("run", f"--model_backend {backend} {LORA}")
    optimist("export", "run", "out")
    assert first_and_last("run") == (loss_of(loaded("model")), loss_of(loaded("out")))


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_that_are_missing_misshapen_or_unused_are_named(finetune, backend):
    build("llama")
    change_weights(lambda tensors: tensors.update({"model.layers.0.extra": torch.ones(2)}))
    assert "does not use the stored model.layers.0.extra" in finetune("a", f"--model_backend {backend}")
    change_weights(lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}))
    assert "model.norm.weight is (3,) in its weights" in finetune("b", f"--model_backend {backend}", status=2)
    change_weights(lambda tensors: tensors.pop("model.norm.weight"))
    assert "lack model.norm.weight" in finetune("c", f"--model_backend {backend}", status=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(quantization_config={"quant_method": "awq"}), "is stored quantized"),
        (dict(model_type="t5"), "not a decoder-only language model"),
        (dict(model_type="vit"), "not a decoder-only language model"),
        (dict(model_type="bert"), "is not causal"),
        (dict(model_type="llama9"), "does not know the model_type 'llama9'"),
        (dict(hidden_act="none"), "transformers cannot run LlamaForCausalLM"),
    ],
)
def test_what_is_no_trainable_causal_model_is_refused_before_its_weights_are_needed(finetune, changes, message):
    Path(build("llama", **changes), "model.safetensors").unlink()
    assert message in finetune("run", status=2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_text_tower_of_a_multimodal_model_trains_and_exports(finetune, optimist, backend):
    build("gemma3")
    assert f"Backend   {backend}" in finetune("run", f"--model_backend {backend} {LORA}")
    optimist("export", "run", "out", "--text_only")
    optimist("export", "run", "adapter", "--format", "peft")
    assert loaded("out").config.model_type == "gemma3_text"
    assert first_and_last("run") == (loss_of(loaded("model")), loss_of(loaded("out")))
    assert first_and_last("run")[1] == loss_of(loaded("model", "adapter"))
    finetune("more", model="adapter")
    assert first_and_last("more")[0] == pytest.approx(first_and_last("run")[1], abs=1e-4)


def test_a_runs_checkpoint_moves_between_the_backends_but_does_not_resume_on_the_other(finetune, optimist):
    build("qwen2")
    finetune("first", "--model_backend native")
    assert "Backend   transformers" in finetune("second", f"--model_backend transformers {LORA}", "first")
    assert "Backend   native" in finetune("third", "--model_backend native", "second")
    assert first_and_last("second")[0] == pytest.approx(first_and_last("first")[1], abs=1e-4)
    assert first_and_last("third")[0] == pytest.approx(first_and_last("second")[1], abs=1e-4)
    assert "in float32 with litgpt" in optimist("export", "second", "lit", "--format", "litgpt")
    assert "on another backend" in finetune("first", "--resume true --model_backend transformers", status=2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_auxiliary_loss_trains_the_router_and_does_not_depend_on_the_micro_batch(finetune, backend):
    build("mixtral", router_aux_loss_coef=0.5)
    for size in (1, 3):
        finetune(f"by-{size}", f"--model_backend {backend} --train.micro_batch_size {size}")
    assert_agree("by-1", "by-3")
    assert losses("by-1")[1] == loss_of(loaded("model"))  # the logged loss is the cross-entropy alone
    amend("model/config.json", router_aux_loss_coef=0.0)
    assert "nothing balances" in finetune("without", f"--model_backend {backend}")
    assert not losses("without", "aux_loss") and losses("by-1", "aux_loss")[0] > 0.5 * 2 * 0.99
    assert losses("without", "grad_norm")[1] != pytest.approx(losses("by-1", "grad_norm")[1], rel=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("objective", ["dpo", "simpo"])
def test_preference_tuning_keeps_the_auxiliary_loss(finetune, backend, objective):
    pairs = [{"prompt": f"{number}+1=", "chosen": str(number + 1), "rejected": "none"} for number in range(3)]
    for coefficient in (0.5, 0.0):
        build("mixtral", rows=pairs, router_aux_loss_coef=coefficient)
        finetune(f"run-{coefficient}", f"--model_backend {backend} --objective.name {objective}")
    assert losses("run-0.5", "aux_loss")[0] > 0
    assert losses("run-0.5", "grad_norm")[1] != pytest.approx(losses("run-0.0", "grad_norm")[1], rel=1e-4)


def test_new_experts_are_balanced_unless_the_user_says_not_to(run):
    experts = "--model_config.mlp_class_name LLaMAMoE --model_config.n_expert 4 --model_config.n_expert_per_token 2"
    assert "warning" not in run("balanced", experts) and losses("balanced", "aux_loss")[0] > 0.01 * 2 * 0.99
    run("free", f"{experts} --model_config.router_aux_loss_coef 0")
    assert not losses("free", "aux_loss")


def test_experts_are_held_in_4_bits_on_both_backends(finetune, optimist):
    build("mixtral")
    for backend in BACKENDS:
        finetune(backend, f"{LORA} --lora.mlp --quantize bnb.nf4 --model_backend {backend}")
    assert first_and_last("transformers")[0] == pytest.approx(first_and_last("native")[0], abs=1e-4)
    assert first_and_last("transformers")[0] != loss_of(loaded("model"))
    experts = [param for name, param in api.load("transformers").module().named_parameters() if "_proj" in name]
    assert {param.dtype for param in experts if not param.requires_grad} == {torch.uint8}
    optimist("export", "transformers", "out")
    assert first_and_last("transformers")[1] == loss_of(loaded("out"))


@pytest.mark.parametrize(
    ("model_type", "roles"),
    [
        ("gpt_oss", {"experts.gate_up_proj": "matrices", "experts.down_proj_bias": "vectors", "sinks": "vectors"}),
        ("mamba", {"conv1d.weight": "vectors", "A_log": "vectors", "in_proj.weight": "matrices"}),
        ("gpt2", {"c_attn.weight": "matrices", "wpe.weight": "embeddings", "wte.weight": "head"}),
        ("olmo3", {"embed_tokens.weight": "embeddings", "lm_head.weight": "head", "q_norm.weight": "vectors"}),
    ],
)
def test_parameters_get_their_roles(model_type, roles):
    tied = model_type == "gpt2"
    overrides = {"model_name": build(model_type), "model_backend": "transformers", "train.tie_embeddings": tied}
    found = request_model(api.load_config("pretrain", overrides=overrides)).build(8, None, {}).parameter_roles()
    for ending, role in roles.items():
        assert {found[name] for name in found if name.endswith(ending)} == {role}


def test_omuon_orthogonalizes_each_fused_expert():
    from optim import OMuon

    gradient = torch.randn(3, 8, 6, generator=torch.Generator().manual_seed(0))
    fused, apart = torch.zeros(3, 8, 6, requires_grad=True), [torch.zeros(8, 6, requires_grad=True) for _ in gradient]
    for param, grad in zip([fused, *apart], [gradient, *gradient], strict=True):
        param.grad = grad.clone()
    OMuon([{"params": [fused], "stacked": True}, {"params": apart}], lr=0.1).step()
    torch.testing.assert_close(fused, torch.stack(apart))


def test_rotary_frequencies_stay_in_fp32_and_16_bit_runs_follow_the_fp32_one(finetune):
    build("cohere")
    model = api.load("model").module().to(torch.bfloat16)
    assert {buffer.dtype for name, buffer in model.named_buffers() if "inv_freq" in name} == {torch.float32}
    for precision in ("32-true", "bf16-mixed", "bf16-true"):
        finetune(precision, f"--precision {precision} {LORA} --lora.mlp --lora.head")
        assert first_and_last(precision) == pytest.approx(first_and_last("32-true"), abs=0.1)


def test_multiple_choice_scores_agree_between_packed_and_padded_batches(optimist):
    from conftest import questions, write_rows

    write_rows("questions.jsonl", questions(6))
    build("llama", attention_bias=False)
    found = [api.load("model", model_backend=backend).evaluate("questions.jsonl") for backend in BACKENDS]
    padded = api.load("model", model_backend="transformers")
    padded.module().traits = dataclasses.replace(padded.module().traits, runner=Runner("sdpa", packs=False))
    found.append(padded.evaluate("questions.jsonl"))
    assert found[0]["confusion"] == found[1]["confusion"] == found[2]["confusion"]
    assert [each["loss"] for each in found] == pytest.approx([found[0]["loss"]] * 3, abs=1e-5)


@pytest.fixture
def pretrain(optimist):
    Path("text.txt").write_text(" ".join(row["prompt"] + row["completion"] for row in ROWS * 9))
    quick = "--data.path text.txt --data.split 3,1 --train.max_steps 2 --train.global_batch_size 2 --logger_name none"
    quick += " --train.max_seq_length 16 --eval.max_new_tokens 3"
    return lambda out, flags, status=0: optimist(
        "pretrain", "--out_dir", out, *f"{quick} {flags}".split(), status=status
    )


@pytest.mark.parametrize(("model_type", "backend"), [("gemma2", "native"), ("granite", "transformers")])
def test_a_config_json_alone_is_pretrained_resumed_and_exported(pretrain, optimist, model_type, backend):
    Path("config").mkdir()
    shutil.copy(Path(build(model_type), "config.json"), "config")
    assert f"Backend   {backend}" in pretrain("whole", "--model_name config")
    pretrain("parts", f"--model_name config {ONE_STEP}", status=75)
    shutil.rmtree("config")
    optimist("pretrain", "--out_dir", "parts", "--resume", "true")
    assert_same_run("whole", "parts")
    optimist("export", "whole", "out")
    assert loaded("out").config.model_type == model_type


def test_a_new_model_of_transformers_has_its_familys_initialization_and_follows_the_seed(pretrain):
    build("gpt2", initializer_range=0.04)
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        pretrain(name, f"--model_name model --model_backend transformers --seed {seed} --optim.learning_rate 1e-9")
    assert_same_run("a", "b")
    ours, theirs = weights("a"), transformers.GPT2LMHeadModel(transformers.AutoConfig.from_pretrained("model"))
    for name, param in theirs.named_parameters():
        assert ours[name].std().item() == pytest.approx(param.std().item(), rel=0.1, abs=1e-6), name
    first, second = (ours[f"transformer.h.{index}.mlp.c_fc.weight"] for index in (0, 1))
    assert not first.equal(second) and not first.equal(weights("c")["transformer.h.0.mlp.c_fc.weight"])


def test_model_config_amends_config_json_and_known_names_run_on_transformers(pretrain):
    build("llama")
    assert "1 layer of width 64" in (output := pretrain("a", "--model_name model --model_config.num_hidden_layers 1"))
    assert "Backend   transformers" in output
    assert "1 layer of width 64" in (output := pretrain("b", "--model_name model --model_config.n_layer 1"))
    assert "Backend   native" in output
    assert "Did you mean hidden_size?" in pretrain("c", "--model_name model --model_config.hiden_size 8", status=2)
    assert "LlamaForCausalLM" in pretrain("d", "--model_backend transformers")


def test_an_unknown_name_is_a_label_beside_a_complete_model_config(pretrain):
    shape = "--model_config.n_layer 1 --model_config.n_head 2 --model_config.n_embd 16"
    assert "Model     my-OLMo:" in pretrain("labeled", f"--model_name my-OLMo {shape}")
    pretrain("plain", shape)
    assert_same_run("labeled", "plain")
    assert "The nearest are: pythia-14m" in pretrain("other", "--model_name pythia-14", status=2)


REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path("ran").touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_code_runs_only_when_the_user_says_so(finetune, optimist, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    expected = loss_of(loaded(build("llama")))
    Path("model/own.py").write_text(REMOTE_CODE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    amend("model/config.json", auto_map=auto_map, attn_implementation="someone/kernel")
    finetune("built-in", "--model_backend transformers")
    amend("model/config.json", model_type="own")
    assert "--trust_remote_code" in finetune("run", status=2) and not Path("ran").exists()

    assert "--resume true --trust_remote_code" in finetune("run", f"--trust_remote_code {ONE_STEP}", status=75)
    assert Path("ran").exists() and first_and_last("run")[0] == expected
    with Path("run/config.yaml").open("a") as config:
        config.write("trust_remote_code: true\n")
    resume = ("finetune", "--out_dir", "run", "--resume", "true")
    for words in (resume, ("finetune", "--config", "run/step-00000001/config.yaml", "--out_dir", "copy")):
        assert "--trust_remote_code" in optimist(*words, status=2)
    optimist(*resume, "--trust_remote_code")
    assert "--trust_remote_code" in optimist("generate", "run", status=2)
    optimist("export", "run", "out", "--trust_remote_code")
    assert json.loads(Path("out/config.json").read_text())["auto_map"] == auto_map and Path("out/own.py").exists()


VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=8)
TEXT = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
TEXT |= dict(vocab_size=320, head_dim=16, initializer_range=0.2, pad_token_id=None, bos_token_id=1, eos_token_id=2)
MROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=100.0, mrope_section=[2, 3, 3]))
QWEN_VISION = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)
MULTIMODAL = {
    "llava": dict(text_config=dict(TEXT, model_type="llama"), vision_config=dict(VISION, patch_size=4)),
    "mistral3": dict(text_config=TEXT, vision_config=dict(VISION, patch_size=4)),
    "smolvlm": dict(text_config=dict(TEXT, model_type="llama"), vision_config=dict(VISION, patch_size=4)),
    "qwen2_5_vl": dict(text_config=TEXT | MROPE, vision_config=QWEN_VISION),
    "qwen3_vl": dict(text_config=TEXT | MROPE, vision_config=dict(QWEN_VISION, deepstack_visual_indexes=[0])),
}


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_a_decoder_is_taken_from_a_model_that_transformers_loads_only_whole(finetune, optimist, model_type):
    build("llama")
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(MULTIMODAL[model_type]))
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    whole.save_pretrained("model")
    finetune("run", f"{LORA} --model_backend transformers")
    optimist("export", "run", "out", "--text_only")
    assert first_and_last("run") == (loss_of(whole, "run/final"), loss_of(loaded("out"), "out"))
    optimist("export", "run", "all")
    exported, report = transformers.AutoModelForImageTextToText.from_pretrained("all", output_loading_info=True)
    assert not report["missing_keys"] and first_and_last("run")[1] == loss_of(exported, "out")
    optimist("export", "run", "adapter", "--format", "peft")
    assert first_and_last("run")[1] == loss_of(peft.PeftModel.from_pretrained(whole, "adapter"), "out")
    finetune("more", model="adapter")
    finetune("native", LORA)
    assert "Read back with peft" in optimist("export", "native", "native-adapter", "--format", "peft")
    assert first_and_last("more")[0] == pytest.approx(first_and_last("run")[1], abs=1e-4)
    assert first_and_last("native")[0] == pytest.approx(first_and_last("run")[0], abs=1e-4)


def test_samples_longer_than_a_chunk_are_refused_where_transformers_then_sees_later_tokens(finetune):
    model = loaded(build("nemotron_h", chunk_size=16))
    ids = torch.arange(3, 43)[None]
    if (model(ids).logits[:, :20] - model(ids[:, :20]).logits).abs().max() > 1e-3:
        assert "sees later tokens in a sample of more than 16" in finetune("run", status=2)
    else:
        finetune("run")
        assert first_and_last("run")[0] == loss_of(model)


def test_vocab_json_is_split_as_its_own_family_does(base):
    Tokenizer(base).backend.model.save(".")
    Path("tokenizer_config.json").write_text(json.dumps(dict(tokenizer_class="Qwen2Tokenizer")))
    text = "the cafe\u0301 (cat"  # Qwen composes the accent first
    expected = transformers.AutoTokenizer.from_pretrained(".").encode(text)
    assert Tokenizer(Path()).encode(text) == expected != Tokenizer(base).encode(text)
