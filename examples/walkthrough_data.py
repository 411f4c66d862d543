"""Writes the data of docs/getting-started.md: stories about made-up facts, chats, preference pairs and a benchmark.

The world is so small that a model of 200,000 parameters can learn it. Every animal is in the stories. One in five is
in no chat or pair, and the benchmark asks only about those.
"""

import itertools
import json
import random
from pathlib import Path

NAMES = [
    a + b
    for a, b in itertools.product(
        ("Ba", "Do", "Fi", "Ka", "Lu", "Mo", "Ne", "Pi", "Ru", "To"), ("bo", "la", "mi", "ro", "zu")
    )
]
FACTS = {  # how each is stated, how it is asked, and its values
    "kind": ("{} is a {}.", "What is {}?", ("fox", "goat", "heron", "mole")),
    "home": ("{} lives by the {}.", "Where does {} live?", ("river", "mill", "bridge", "orchard")),
    "food": ("{} eats {}.", "What does {} eat?", ("apples", "beans", "clover", "plums")),
}
EVENTS = ("One day {} met {}.", "{} waved at {}.", "It rained, so {} went to see {}.", "{} sang a song for {}.")
RUDE = ("Who cares.", "Go away.", "Look it up.")
TASK = """task: animals
dataset_path: json
dataset_kwargs: {data_files: {test: world/questions.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: "{{choices}}"
doc_to_target: answer
target_delimiter: ""
metric_list: [{metric: acc}]
"""

rng = random.Random(0)
world = {(name, fact): rng.choice(FACTS[fact][2]) for name in NAMES for fact in FACTS}


def statement(name: str, fact: str, value: str | None = None) -> str:
    return FACTS[fact][0].format(name, value or world[name, fact])


def story() -> str:
    one, other = rng.sample(NAMES, 2)
    facts = [statement(rng.choice([one, other]), rng.choice(list(FACTS))) for _ in range(4)]
    return " ".join([*facts[:2], rng.choice(EVENTS).format(one, other), *facts[2:]])


def turn(role: str, text: str) -> dict[str, str]:
    return {"role": role, "content": text}


def write(name: str, rows: list[dict]) -> None:
    Path("world", name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def exchange(name: str, fact: str, rude_share: float) -> list[dict[str, str]]:
    reply = rng.choice(RUDE) if rng.random() < rude_share else statement(name, fact)
    return [turn("user", FACTS[fact][1].format(name)), turn("assistant", reply)]


held_out = NAMES[::6] + NAMES[4:5]
seen = [key for key in world if key[0] not in held_out]
Path("world/tasks").mkdir(parents=True, exist_ok=True)
Path("world/tasks/animals.yaml").write_text(TASK, encoding="utf-8")
write("stories.jsonl", [{"text": story()} for _ in range(20_000)])
# As in data that nobody has checked, many replies are unhelpful. The pairs say which are wanted.
write(
    "chats.jsonl",
    [
        {"messages": [m for key in rng.sample(seen, rng.randint(1, 3)) for m in exchange(*key, 0.5)]}
        for _ in range(2000)
    ],
)
exchanges = [exchange(*rng.choice(seen), 0) for _ in range(400)]
write(
    "pairs.jsonl",
    [
        {"prompt": [asked], "chosen": [reply], "rejected": [turn("assistant", rng.choice(RUDE))]}
        for asked, reply in exchanges
    ],
)
write(
    "questions.jsonl",
    [
        {
            "question": ask.format(name),
            "choices": [statement(name, fact, value) for value in values],
            "answer": values.index(world[name, fact]),
        }
        for name in held_out
        for fact, (_, ask, values) in FACTS.items()
    ],
)
