"""Turns the stories of a pretraining run into conversations that a tiny model can learn.

    python examples/story_chats.py runs/stories chats

Each request, such as "Tell me a story about Lily, the ball and the park.", is made from its story.
The run's training stories go to train.jsonl, and those that it held out to validation.jsonl,
so the chat model is validated on stories that it has never seen. This script is model-written.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

import lm

NAME = re.compile(r"\b(?:named|called) ([A-Z][a-z]+)|\b([A-Z][a-z]+) and [A-Z][a-z]+ ")
THING = re.compile(r"\bthe ([a-z]{3,})[.,!?]")  # A word that ends a phrase is most likely a noun.


def request_for(story: str) -> str:
    """It names the story's hero and the two things that it mentions most, where it has them."""
    subjects = []
    if name := NAME.search(story):
        subjects.append(name[1] or name[2])
    for thing, _ in Counter(THING.findall(story)).most_common(2):
        subjects.append(f"the {thing}")
    if not subjects:
        return "Tell me a story."
    *others, last = subjects
    listed = f"{', '.join(others)} and {last}" if others else last
    return f"Tell me a story about {listed}."


def write_chats(run: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "validation"):
        lines = []
        for document in lm.inspect(run, split=split, limit=None):
            story = document["text"].strip()
            messages = [
                {"role": "user", "content": request_for(story)},
                {"role": "assistant", "content": story},
            ]
            lines.append(json.dumps({"messages": messages}) + "\n")
        path = folder / f"{split}.jsonl"
        path.write_text("".join(lines), encoding="utf-8")
        print(f"{path}: {len(lines):,} conversations")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make conversations from a run's stories.")
    parser.add_argument("run", type=Path, help="a run that was pretrained on stories")
    parser.add_argument("folder", type=Path, help="where the conversations go")
    arguments = parser.parse_args()
    write_chats(arguments.run, arguments.folder)
