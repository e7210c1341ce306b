"""Real text and photographs that need no download: Python's manual, and scikit-image's samples."""

import random
from importlib import resources
from pydoc_data.topics import topics

import numpy
import torch
from PIL import Image
from torch import Tensor

# No photograph is in both.
TUNING_PHOTOS = ("astronaut.png", "coffee.png", "rocket.jpg", "camera.png")
UNSEEN_PHOTOS = ("chelsea.png", "motorcycle_left.png", "coins.png", "ihc.png", "clock_motion.png")

_MEAN, _DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def passages(count: int, unseen: bool, words: int = 130) -> list[str]:
    """Of prose. Those for tuning and the unseen ones are on different topics."""
    found = []
    for name in sorted(topics)[unseen::2]:
        prose = [line for line in topics[name].splitlines() if line[:1].isalpha()]
        text = " ".join(prose).split()
        found += [" ".join(text[at : at + words]) for at in range(0, len(text) - words, words)]
    return random.Random(0).sample(sorted(set(found)), count)


def photographs(count: int, unseen: bool, side: int = 224) -> list[Tensor]:
    """Square crops of half to all of the shorter side, normalized as for ImageNet."""
    draw, names, crops = random.Random(0), UNSEEN_PHOTOS if unseen else TUNING_PHOTOS, []
    for at in range(count):
        with (resources.files("skimage.data") / names[at % len(names)]).open("rb") as file:
            photo = Image.open(file).convert("RGB")
        size = int(min(photo.size) * draw.uniform(0.5, 1))
        left, top = (draw.randint(0, each - size) for each in photo.size)
        crop = photo.crop((left, top, left + size, top + size)).resize((side, side))
        pixels = (torch.from_numpy(numpy.array(crop)) / 255 - _MEAN) / _DEVIATION
        crops.append(pixels.permute(2, 0, 1)[None].contiguous())
    return crops
