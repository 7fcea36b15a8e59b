"""Writes train.jsonl and held_out.jsonl into the given folder: short requests, with no answers."""

import json
import random
import sys
from pathlib import Path

REQUESTS = ["What is {}?", "Describe {} in one sentence.", "Tell me a fact about {}.", "Explain {} to a child."]
TOPICS = """
    a volcano, a glacier, a desert, a river, an island, a cave, a rainbow, a storm, a comet, a planet, a galaxy,
    an eclipse, a whale, a spider, a camel, an owl, a penguin, a frog, a bee, a shark, a wolf, a snail, a giraffe,
    an octopus, an oak, a cactus, a mushroom, a rose, a seed, a forest, a violin, a drum, a piano, a poem, a novel,
    an opera, a bridge, a castle, a lighthouse, a library, a museum, a harbour, a bicycle, a submarine, a rocket,
    a train, a compass, a magnet, a battery, a telescope, a clock, a camera, a computer, a robot, a map, a calendar,
    a vaccine, a muscle, a skeleton, a virus, an atom, a crystal, a fossil, a triangle, a fraction, a bank, a market,
    an election, a tax, a law, a farm, a bakery, a cheese, a soup, a marathon, a puzzle, a dream, a shadow, an echo,
    a tide, a windmill, a dam, a tunnel, an engine, a mirror, a candle, a kite, a tent, a ladder, a hammer, a coin,
    a flag, a dictionary, a hospital, a school, a satellite
"""
HELD_OUT_TOPICS = 24


def main(folder: Path) -> None:
    topics = [topic.strip() for topic in TOPICS.split(",")]
    random.Random(0).shuffle(topics)
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in (("held_out", topics[:HELD_OUT_TOPICS]), ("train", topics[HELD_OUT_TOPICS:])):
        rows = [{"prompt": request.format(topic)} for topic in own for request in REQUESTS]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
