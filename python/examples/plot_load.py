"""Counts which experts a text makes hot, and draws the heat map.

python python/examples/plot_load.py TEXT_FILE PICTURE [MODEL]
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from moe_router.transformers import count_load, patch

BATCH = 4


def main(text: str, picture: str, name: str = "ibm-granite/granite-3.1-1b-a400m-instruct") -> None:
    model = AutoModel.from_pretrained(name, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(name)
    paragraphs = [" ".join(each.split()) for each in Path(text).read_text("utf-8").split("\n\n")]
    paragraphs = sorted(filter(None, paragraphs), key=len)
    patch(model)
    with torch.no_grad(), count_load(model) as load:
        for start in range(0, len(paragraphs), BATCH):
            model(**tokenizer(paragraphs[start : start + BATCH], padding=True, return_tensors="pt"))
    print(load)
    load.plot().savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:])
