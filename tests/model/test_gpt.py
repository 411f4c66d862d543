"""Our GPT against litgpt's and transformers'."""

from pathlib import Path

import litgpt
import pytest
import torch
import torch.nn.functional as F
import transformers
from conftest import losses, weights
from helpers import ARCHITECTURES, SMALL, Trap, build_model, fused_loss

from optimist.data.tokenizer import Tokenizer
from optimist.model.decoding import generate
from optimist.model.native.catalog import named_fields
from optimist.model.native.config import make_config, saved_fields
from optimist.model.sampling import Sampling


def small_model(name, seed=0, **changes):
    return build_model(make_config(named_fields(name) | SMALL | changes), 24, seed)


def some_ids():
    return torch.randint(96, (2, 3, 20), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("tied", [False, True])
def test_the_fused_loss_is_the_loss_of_litgpts_logits(name, tied):
    ours = small_model(name, tie_embeddings=tied, **ARCHITECTURES[name])
    theirs = litgpt.GPT.from_name(name, **SMALL, **ARCHITECTURES[name])
    theirs.load_state_dict(ours.state_dict())
    if tied:
        theirs.lm_head.weight = theirs.transformer.wte.weight
    inputs, targets = some_ids()
    found = fused_loss(ours, inputs, targets)
    expected = F.cross_entropy(theirs(inputs).flatten(0, 1), targets.flatten(), reduction="sum")
    torch.testing.assert_close(found, expected)
    gradients = [
        torch.autograd.grad(loss, list(model.parameters())) for loss, model in ((found, ours), (expected, theirs))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_gpt2s_logits_are_transformers():
    torch.manual_seed(0)
    sizes = dict(n_layer=2, n_embd=32, n_head=4, n_positions=24, vocab_size=96, bos_token_id=0, eos_token_id=0)
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    for param in theirs.parameters():
        param.data.add_(0.1 * torch.randn_like(param))
    renamed = {"ln_1": "norm_1", "ln_2": "norm_2", "c_attn": "qkv", "c_fc": "fc", "c_proj": "proj"}
    ours = small_model("gpt2").eval()
    ours.load_state_dict(
        {
            ".".join(renamed.get(part, part) for part in name.split(".")): tensor.t() if ".c_" in name else tensor
            for name, tensor in theirs.state_dict().items()
        }
    )
    inputs, targets = some_ids()
    logits = theirs(inputs).logits
    torch.testing.assert_close(ours(inputs), logits)
    torch.testing.assert_close(fused_loss(ours, inputs, targets), F.cross_entropy(logits.mT, targets, reduction="sum"))
    assert ours.lm_head.weight is ours.transformer.wte.weight


@pytest.mark.parametrize("kind", ["dropout", "attention_dropout", "embedding_dropout"])
def test_each_dropout_acts_in_training_only(kind):
    rates = dict(dropout=0, attention_dropout=0, embedding_dropout=0)
    plain, dropped = small_model("gpt2", **rates), small_model("gpt2", **rates | {kind: 0.5})
    inputs, targets = some_ids()
    assert (
        fused_loss(dropped, inputs, targets)
        != fused_loss(plain, inputs, targets)
        == fused_loss(dropped.eval(), inputs, targets)
    )


def test_tensor_parallel_ranks_drop_attention_differently_and_keep_their_shared_draws():
    attention, heads, seen = small_model("gpt2").transformer.h[0].attn, torch.randn(1, 2, 9, 8), []
    for attention.tensor_rank in (0, 1):
        torch.manual_seed(0)
        seen.append((attention._attend(heads, heads, heads, None), torch.rand(())))
    assert not seen[0][0].equal(seen[1][0]) and seen[0][1] == seen[1][1]


@pytest.mark.parametrize("name", ["gpt2", "pythia-14m", "Gemma-2-2b"])
def test_cached_generation_is_the_likeliest_token_each_time(name):
    sizes = ARCHITECTURES.get(name, {}) | ({"sliding_window_size": 2} if "Gemma" in name else {})  # below the prompt
    model, ids = small_model(name, init_std=0.3, **sizes).eval(), [5, 6, 7]
    found = generate(model, ids, 60, Sampling((95,), temperature=0), vocab_size=90)
    for _ in range(20):
        ids = [*ids, int(model(torch.tensor([ids]))[0, -1, :90].argmax())]
    assert found[:20] == ids[3:] and len(ids[:3] + found) == model.context_length() + 1 and max(found) < 90
    model.set_kv_cache(batch_size=1)
    torch.testing.assert_close(model(torch.tensor([ids]), torch.arange(len(ids))), model(torch.tensor([ids])))


def test_initial_weights_follow_the_seed_and_have_their_scales():
    model, again, other = (small_model("gpt2", seed, n_embd=128) for seed in (1, 1, 2))
    block = model.transformer.h[0]
    assert block.mlp.fc.weight.equal(again.transformer.h[0].mlp.fc.weight)
    assert not any(
        block.mlp.fc.weight.equal(rest.mlp.fc.weight) for rest in (other.transformer.h[0], model.transformer.h[1])
    )
    assert [block.mlp.fc.weight.std().item(), block.mlp.proj.weight.std().item()] == pytest.approx(
        [0.02, 0.01], rel=0.02
    )
    assert not block.mlp.fc.bias.any() and block.norm_1.weight.eq(1).all()


def test_a_named_model_keeps_its_vocabulary():
    assert make_config(named_fields("EleutherAI/pythia-14m"), tokenizer_size=300).padded_vocab_size == 50304
    assert make_config(named_fields("optimist-tiny"), tokenizer_size=300).padded_vocab_size == 320


def test_litgpt_loads_the_final_folder(run):
    run("run", "--train.tie_embeddings true")
    final, prompt = Path("run/final").resolve(), "the small cat"
    tokenizer, ours = Tokenizer(final), build_model(make_config(saved_fields(final)), 32, 0, final)
    theirs = litgpt.LLM.load(str(final))
    ids = theirs.preprocessor.encode(prompt)
    assert ids.tolist() == tokenizer.encode(prompt) == transformers.AutoTokenizer.from_pretrained(final).encode(prompt)
    torch.testing.assert_close(theirs.model(ids[None].long()), ours(ids[None].long()), atol=0.05, rtol=0)
    assert weights("run")["lm_head.weight"].equal(weights("run")["transformer.wte.weight"])
    assert ours.lm_head.weight is ours.transformer.wte.weight


@pytest.mark.parametrize("checkpoint", ["first", "first/final", "first/step-00000006"])
def test_any_checkpoint_generates_and_starts_a_new_run(optimist, run, checkpoint):
    run("first", "--model_name gpt2 --model_config.n_head 4")
    sample = optimist("generate", checkpoint, "--prompt", "the cat", "--max_new_tokens", 50)
    assert sample.startswith("the cat") and sample == optimist(
        "generate", checkpoint, "--prompt=the cat", "--max_new_tokens=50"
    )
    flags = "--model_name null --model_config null --eval.initial_validation --train.max_steps 2"
    run("second", f"--initial_checkpoint_dir {checkpoint} {flags}")
    assert losses("second", "val_loss")[0] == losses("first", "val_loss")[-1]


def test_weights_that_would_run_code_are_refused(run, optimist):
    run("run")
    Path("run/final/checkpoint.json").unlink()  # as in a folder of litgpt's, which has no checksums
    torch.save({"x": Trap()}, "run/final/lit_model.pth")
    assert "would run code" in optimist("generate", "run/final", status=2) and not Path("ran").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model_name pythia-14", "pythia-14m"),
        ("--model_config.n_layers 1", "Did you mean n_layer?"),
        ("--model_config.n_layer two", "must be int"),
        ("--model_config.n_head 5", "must divide n_embd"),
        ("--model_config.init_std -1", "above 0"),
        ("--model_name null", "needs n_head"),
        ("--train.max_seq_length 33", "context of 32"),
        ("--tokenizer_dir ./missing", "no folder"),
        ("--initial_checkpoint_dir .", "holds neither"),
    ],
)
def test_a_bad_model_is_refused_and_leaves_no_folder(run, flags, message):
    assert message in run("run", flags, status=2) and not Path("run").exists()
