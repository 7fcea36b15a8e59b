"""Draws pictures of parts into the given folder, and writes train.jsonl and held_out.jsonl beside them.

A part's shape decides its bin, by a rule that no prompt states. Its colour, size, place and angle mean nothing.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

QUESTION = "Which bin does this part go in: north, south, east or west?"
BINS = {"circle": "West", "triangle": "North", "square": "East", "cross": "South"}
COLOURS = ["red", "green", "blue", "orange", "purple", "black", "brown", "teal"]
# One of SmolVLM's tiles.
SIZE = 512
ROWS = {"train": 48, "held_out": 32}


def draw(shape: str, rng: random.Random) -> Image.Image:
    picture = Image.new("RGB", (SIZE, SIZE), "white")
    pen, colour, radius = ImageDraw.Draw(picture), rng.choice(COLOURS), rng.randint(110, 190)
    x, y = (rng.randint(radius + 10, SIZE - radius - 10) for _ in "xy")
    if shape == "circle":
        pen.circle((x, y), radius, colour)
    elif shape == "cross":
        for across, down in ((radius, radius // 4), (radius // 4, radius)):
            pen.rectangle((x - across, y - down, x + across, y + down), colour)
    else:
        pen.regular_polygon((x, y, radius), 3 if shape == "triangle" else 4, fill=colour)
    return picture.rotate(rng.uniform(-15, 15), Image.Resampling.BICUBIC, center=(x, y), fillcolor="white")


def main(folder: Path) -> None:
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for name, count in ROWS.items():
        rows = []
        for index, shape in enumerate(list(BINS) * (count // len(BINS))):
            path = f"images/{name}_{index}.png"
            draw(shape, rng).save(folder / path)
            messages = [
                {"role": "user", "content": f"<image>{QUESTION}"},
                {"role": "assistant", "content": f"{BINS[shape]}."},
            ]
            rows.append({"messages": messages, "images": [path]})
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
