"""Writes the images and rows of clothes-smolvlm.yaml into a new folder, `clothes`.

The images are the first of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; Zalando SE, MIT licence). Give the folder
with its four .gz files, which Debian's package dataset-fashion-mnist puts into /usr/share/datasets/fashion-mnist.
"""

import gzip
import json
import sys
from pathlib import Path

from PIL import Image

NAMES = ["T-shirt", "Trousers", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Boot"]
SIDE = 28


def write(source: Path, part: str, name: str, count: int) -> None:
    pixels = gzip.decompress((source / f"{part}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((source / f"{part}-labels-idx1-ubyte.gz").read_bytes())[8:]
    Path("clothes", name).mkdir(parents=True)
    with Path("clothes", f"{name}.jsonl").open("w") as rows:
        for index in range(count):
            path = f"{name}/{index}.png"
            Image.frombytes("L", (SIDE, SIDE), pixels[index * SIDE**2 : (index + 1) * SIDE**2]).save(f"clothes/{path}")
            print(json.dumps({"image": path, "prompt": "Which is it?", "response": NAMES[labels[index]]}), file=rows)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
    write(folder, "train", "train", 400)
    write(folder, "t10k", "test", 200)
