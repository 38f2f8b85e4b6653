"""Writes 70 questions to train on, and 30 that training never sees."""

import json
from pathlib import Path

NAMES = {
    "animal": """salmon otter wasp heron lizard camel crab moth badger trout sparrow beetle donkey eel falcon gecko
        hamster jaguar koala lobster moose newt owl panda rabbit seal toad walrus zebra beaver cobra dolphin ferret
        goose hyena lemur magpie oyster parrot raccoon shark turtle weasel bison cricket eagle frog goat
        penguin squid""",
    "plant": """fern tulip oak cactus ivy clover maple daisy birch rose thistle willow nettle orchid poppy bamboo cedar
        dandelion elm lily pine sunflower violet basil carrot daffodil fir holly jasmine lavender lettuce mint onion
        palm reed spinach tomato vine beech cabbage cypress geranium hazel lilac lotus parsley potato radish spruce
        thyme""",
}


def write(path: str, part: slice) -> None:
    lines = []
    for answer, names in NAMES.items():
        for name in names.split()[part]:
            prompt = [
                {"role": "system", "content": "Answer in one word."},
                {"role": "user", "content": f"Is the {name} an animal or a plant?"},
            ]
            lines.append(json.dumps({"prompt": prompt, "answer": answer}) + "\n")
    Path(path).write_text("".join(lines), encoding="utf-8")


write("train.jsonl", slice(0, 35))
write("held_out.jsonl", slice(35, 50))
