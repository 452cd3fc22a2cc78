"""Replace the bundled CIFAR-10 guidance with a calibrated fit: `python examples/bundle_guidance.py FOLDER`."""

import argparse
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from diffusers_geoguide import GeGMPipeline, calibrate, load_example
from diffusers_geoguide.pipelines.loading import EXAMPLE_FOLDER

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="what `geoguide fit` wrote for google/ddpm-cifar10-32")
    folder = parser.parse_args().folder
    fitted, bundled = GeGMPipeline.from_pretrained(folder).unet.state_dict(), load_example().unet.state_dict()
    if fitted.keys() != bundled.keys() or not all(fitted[name].equal(bundled[name]) for name in bundled):
        parser.error(f"{folder} was fitted on another base.")
    # The base comes from the Hub, and the rest is kept in float16.
    shutil.copytree(folder, EXAMPLE_FOLDER, ignore=shutil.ignore_patterns("unet", "*.png"), dirs_exist_ok=True)
    for path in EXAMPLE_FOLDER.rglob("*.safetensors"):
        save_file({name: tensor.half() for name, tensor in load_file(path).items()}, path, {"format": "pt"})
    calibrate(load_example()).scheduler.save_pretrained(EXAMPLE_FOLDER / "scheduler")
