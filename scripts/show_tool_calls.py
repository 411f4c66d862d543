"""Teaches tool calls to SmolLM2-135M-Instruct, whose own chat template ignores tools, and measures the export.

It finetunes with `--data.chat_template chatml` on generated chats. Before and after, transformers alone generates
greedily for requests whose wording and values were not trained on. Both models get the exported template, so both see
the tools. A valid call is JSON that names a listed tool and has exactly its parameters. A right one is as expected.
"""

import argparse
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers

# For each tool: its description, its parameter, that parameter's values, and requests. The last ones are held out.
TOOLS = {
    "get_weather": (
        "Gives the weather in a city.",
        "city",
        "Oslo Lima Cairo Perth Quito Hanoi Dublin Turin Accra Osaka Lisbon Denver Nairobi Geneva",
        ["What is the weather in {}?", "Is it raining in {}?", "How warm is {} today?", "Do I need a coat in {}?"],
    ),
    "define_word": (
        "Looks up a word in a dictionary.",
        "word",
        "lantern meadow quiver brisk harbor fickle ember thrift gable sonnet plume tundra wicker zenith",
        ["Define {}.", "What does {} mean?", "Look up the word {}.", "Explain the meaning of {} to me."],
    ),
    "set_timer": (
        "Starts a timer.",
        "minutes",
        "3 5 8 10 12 15 20 25 30 45 7 18 40 55",
        ["Set a timer for {} minutes.", "Remind me in {} minutes.", "Count down {} minutes.", "Wake me in {} minutes."],
    ),
    "find_recipe": (
        "Finds a recipe for a dish.",
        "dish",
        "risotto goulash pancakes paella ramen falafel lasagna chowder curry waffles tacos gnocchi fondue borscht",
        ["How do I cook {}?", "Find a recipe for {}.", "I want to make {}.", "Show me how to prepare {}."],
    ),
}
HELD_OUT_VALUES = 4


def definition(name: str) -> dict:
    description, parameter, _, _ = TOOLS[name]
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def make_chat(name: str, wording: str, value: str, rng: random.Random) -> dict:
    """It lists the right tool and one other."""
    names = [name, rng.choice([other for other in TOOLS if other != name])]
    call = {"type": "function", "function": {"name": name, "arguments": {TOOLS[name][1]: value}}}
    messages = [{"role": "user", "content": wording.format(value)}, {"role": "assistant", "tool_calls": [call]}]
    return {"tools": [definition(each) for each in rng.sample(names, 2)], "messages": messages}


def make_chats() -> tuple[list[dict], list[dict]]:
    rng, train, held_out = random.Random(0), [], []
    for name, (_, _, listed, wordings) in TOOLS.items():
        values = listed.split()
        train += [make_chat(name, each, value, rng) for each in wordings[:-1] for value in values[:-HELD_OUT_VALUES]]
        held_out += [make_chat(name, wordings[-1], value, rng) for value in values[-HELD_OUT_VALUES:] for _ in range(2)]
    return train, held_out


def parse_call(reply: str, tools: list[dict]) -> dict | None:
    parameters = {tool["function"]["name"]: set(tool["function"]["parameters"]["properties"]) for tool in tools}
    try:
        call = json.loads(re.findall(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL)[0])
        return call if parameters[call["name"]] == call["arguments"].keys() else None
    except (LookupError, ValueError, TypeError, AttributeError):
        return None


def measure(model_name: str, export: Path, chats: list[dict]) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(export, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    prompts = [
        tokenizer.apply_chat_template(chat["messages"][:1], chat["tools"], add_generation_prompt=True, tokenize=False)
        for chat in chats
    ]
    inputs = tokenizer(prompts, padding=True, add_special_tokens=False, return_tensors="pt")
    outputs = model.generate(**inputs, max_new_tokens=64, do_sample=False)[:, inputs["input_ids"].size(1) :]
    replies = tokenizer.batch_decode(outputs)
    calls = [parse_call(reply, chat["tools"]) for reply, chat in zip(replies, chats, strict=True)]
    expected = [chat["messages"][1]["tool_calls"][0]["function"] for chat in chats]
    valid, right = sum(map(bool, calls)), sum(call == other for call, other in zip(calls, expected, strict=True))
    stopped = sum("<|im_end|>" in reply for reply in replies)
    first = "".join(replies[0].partition("<|im_end|>")[:2])
    return (
        f"of {len(chats)} replies, {valid} are valid calls, {right} are right, and {stopped} stop. The first: {first!r}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new one, for the data, the run and the export")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    folder, (train, held_out) = options.folder, make_chats()
    (folder / "data").mkdir(parents=True)
    for name, chats in (("train", train), ("val", held_out)):
        (folder / "data" / f"{name}.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    settings = (
        "--data.chat_template chatml --lora.r 8 --lora.mlp --optim.learning_rate 1e-3 --train.global_batch_size 4"
    )
    optimist = [sys.executable, "-m", "optimist"]
    paths = ["--data.path", folder / "data", "--out_dir", folder / "run"]
    subprocess.run([*optimist, "finetune", options.model, *settings.split(), *paths], check=True)
    subprocess.run([*optimist, "export", folder / "run", folder / "export"], check=True)
    print("Before:", measure(options.model, folder / "export", held_out))
    print("After:", measure(str(folder / "export"), folder / "export", held_out))


if __name__ == "__main__":
    main()
