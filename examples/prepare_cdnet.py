"""Converts three CDnet 2014 videos into the data sets of the study `shadow-video`.

python examples/prepare_cdnet.py CDNET data

CDNET holds `highway`, `pedestrians` and `office`, each with `input/` and `groundtruth/`. `data/CDnet-train` gets
`highway` up to frame 1100 and the other two videos, and `data/CDnet-test` gets `highway` from frame 1200. The masks
mark moving shadows, and `ignore/` hides every pixel that is neither such a shadow nor a moving object.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

SHADOW_LEVEL, OBJECT_LEVEL = 50, 255
PARTS = (  # data set, video, frame numbers, first labelled frame
    ("CDnet-train", "highway", range(1, 1101), 600),  # few shadows are labelled before this frame
    ("CDnet-train", "pedestrians", range(1, 1100), 300),
    ("CDnet-train", "office", range(1, 2051), 570),
    ("CDnet-test", "highway", range(1200, 1701), 1200),
)


def main(cdnet: Path, output_directory: Path) -> None:
    for name, video, numbers, first_labelled in PARTS:
        images, masks, ignore = (output_directory / name / kind / video for kind in ("images", "masks", "ignore"))
        for directory in images, masks, ignore:
            directory.mkdir(parents=True)
        for number in numbers:
            shutil.copyfile(cdnet / video / "input" / f"in{number:06d}.jpg", images / f"{number:06d}.jpg")
            levels = np.asarray(Image.open(cdnet / video / "groundtruth" / f"gt{number:06d}.png").convert("L"))
            is_moving = np.isin(levels, (SHADOW_LEVEL, OBJECT_LEVEL))
            if number >= first_labelled and is_moving.any():
                Image.fromarray(levels == SHADOW_LEVEL).save(masks / f"{number:06d}.png")
                Image.fromarray(~is_moving).save(ignore / f"{number:06d}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
