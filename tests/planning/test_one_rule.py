"""A value means the same as a flag, in a file and in a dataclass, and follows its method."""

import dataclasses

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import optimist as api
from optimist.config.parse import parse
from optimist.config.schema import FINETUNE, PRETRAIN

SHARED = {
    "optim.name": ["adamw", "omuon", "oftrl", "sgd"],
    "optim.learning_rate": [1e-5, 6e-4, 0.02],
    "optim.weight_decay": [0.0, 0.02, 0.1],
    "optim.schedule": ["cosine", "wsd"],
    "optim.max_norm": [None, 0.5],
    "train.lr_warmup_steps": [0, 100],
    "train.save_interval": [None, 1000],
    "eval.interval": [None, 1000],
    "eval.initial_validation": [False, True],
}
OWN = {
    "pretrain": {"derive_defaults": [False, True], "optim.embedding_lr_ratio": [2.0]},
    "finetune": {"lora.r": [0, 8], "objective.name": ["dpo", "simpo"]},
}


def resolved(args):
    return dataclasses.asdict(api.plan(args).run.args)


@pytest.mark.parametrize("schema", [PRETRAIN, FINETUNE], ids=lambda schema: schema.recipe)
@settings(max_examples=15)
@given(data=st.data())
def test_flags_a_file_and_dataclasses_give_the_same_plan(schema, base, tmp_path_factory, data):
    choices = {option: st.sampled_from(values) for option, values in (SHARED | OWN[schema.recipe]).items()}
    always = {"train.max_steps": st.sampled_from([20, 600]), "train.global_batch_size": st.sampled_from([16, 64])}
    values = data.draw(st.fixed_dictionaries(always, optional=choices)) | {"train.micro_batch_size": 4}
    values |= {"model_name": "optimist-tiny"} if schema is PRETRAIN else {"checkpoint_dir": str(base)}

    flags = [f"--{option}={'null' if value is None else value}" for option, value in values.items()]
    file = tmp_path_factory.mktemp("config") / "config.yaml"
    file.write_text(yaml.safe_dump(values))
    plan = resolved(parse(flags, schema=schema))
    assert plan == resolved(api.load_config(schema.recipe, file)) == resolved(schema.build(values))
    for option, value in values.items():
        group, _, name = option.rpartition(".")
        assert (plan[group] if group else plan)[name] == value
    assert plan["optim"]["learning_rate"] > 0 and plan["optim"]["name"] != "auto"


def test_naming_a_default_changes_nothing():
    assert parse(["--train.max_steps=600"]) == parse([])
    unnamed = parse(["--data.path=rows.jsonl"], schema=FINETUNE)
    assert unnamed == parse([unnamed.checkpoint_dir, "--data.path=rows.jsonl"], schema=FINETUNE)
