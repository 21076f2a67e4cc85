"""Derives the three data sets that the bundled models' configs need from a copy of DUTS-TR.

python examples/prepare_training_data.py data/DUTS-TR

It writes three directories of links beside that copy. `DUTS-split` has 10,053 training images and 500 held-out ones.
`DUTS-objects` has the road vehicles and a quarter of the other training images, for copy-paste augmentation.
`shadow-negatives` has the images that shadow_negatives.txt lists, with empty masks.
"""

import sys
from itertools import product
from pathlib import Path

from PIL import Image

HOLDOUT_COUNT = 500
VEHICLE_SYNSETS = (  # the ImageNet classes with which DUTS-TR's file names start
    *("n02924116", "n03769881", "n04146614", "n04487081"),  # buses
    *("n02958343", "n03594945", "n03670208", "n03770679", "n03777568", "n04037443", "n04285008"),  # cars
)


def create_link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(target)


def main(duts: Path) -> None:
    images = sorted(duts.glob("DUTS-TR-Image/*.jpg"))
    if len(images) < HOLDOUT_COUNT:
        sys.exit(f"{duts}/DUTS-TR-Image has {len(images)} images; expected 10,553.")
    holdout = set(images[:: len(images) // HOLDOUT_COUNT][:HOLDOUT_COUNT])
    for index, image in enumerate(images):
        directories = ["DUTS-split/test" if image in holdout else "DUTS-split/train"]
        if image not in holdout and (index % 4 == 0 or image.name.startswith(VEHICLE_SYNSETS)):
            directories.append("DUTS-objects")
        for directory, path in product(directories, [image, duts / "DUTS-TR-Mask" / f"{image.stem}.png"]):
            create_link(duts.parent / directory / path.relative_to(duts), path)

    negatives = duts.with_name("shadow-negatives")
    (negatives / "ShadowMasks").mkdir(parents=True)
    for name in Path(__file__).with_name("shadow_negatives.txt").read_text().splitlines():
        if name and not name.startswith("#"):
            create_link(negatives / "ShadowImages" / f"{name}.jpg", image := duts / "DUTS-TR-Image" / f"{name}.jpg")
            Image.new("L", Image.open(image).size).save(negatives / "ShadowMasks" / f"{name}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
