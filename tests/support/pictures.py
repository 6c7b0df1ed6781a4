"""Rows with images for the tiny vision-language models, and each row's inputs straight from the processor."""

import numpy as np
from harness import words
from PIL import Image

SIZES = [[(40, 24), (16, 32)], [(24, 24)], []]


def noise(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 255, (size[1], size[0], 3), dtype=np.uint8))


def picture_rows(placeholder, sizes=SIZES):
    return [
        {
            "prompt": f"{words(3, row)} {''.join(f'{placeholder} w{20 + i} ' for i in range(len(some)))}{words(4)}",
            "images": [noise(size, seed=10 * row + i) for i, size in enumerate(some)],
        }
        for row, some in enumerate(sizes)
    ]


def inputs_from(processor, rows):
    by_prompt = {row["prompt"]: row["images"] for row in rows}

    def inputs(group):
        text = group.prompt.row.prompt
        output = processor(text=[text], images=[by_prompt[text]] if by_prompt[text] else None, return_tensors="pt")
        assert output.pop("input_ids")[0].tolist() == group.prompt.ids
        return {name: value for name, value in output.items() if name != "attention_mask"}

    return inputs
