"""Prepare each rival once, and make it into a pipeline for any budget of network calls."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import UNet2DModel
from finetuning import fine_tune
from rivals import classifier_guided, fine_tuned, steered
from safetensors.torch import load_file, save_file
from search import Values
from steering import find_directions

from diffusers_geoguide import attach_guidance, fit_classifier, load_pipeline
from diffusers_geoguide.data.labelled import LabelledImages
from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.distributed import process_state
from diffusers_geoguide.options import DataOptions
from diffusers_geoguide.outputs import prepare_output_dir

sys.path.append(str(Path(__file__).parents[1]))
from judges import make_evaluator

RIVALS = ("steering", "fine-tuning", "classifier")
BUDGETS = (7, 14)  # the numbers of network calls that each is tuned for

# From a rival's settings and a budget of calls.
Maker = Callable[[Values, int], Any]


def parser(description: str | None, seed: int) -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    shared.add_argument("folder", help="our guidance, as `geoguide fit` wrote it and `geoguide calibrate` tuned it")
    shared.add_argument("--dataset_name", default="uoft-cs/cifar10")
    shared.add_argument("--output_dir", required=True, help="the rivals' fits are kept here, and used again")
    shared.add_argument("--fit_seconds", type=float, required=True, help="the time of our fit on this machine")
    shared.add_argument("--random_flip", action="store_true", help="the rivals that train also see mirror images")
    shared.add_argument("--judge", choices=("dinov2", "small"), default="dinov2")
    shared.add_argument("--num_reference", type=int, default=3000)
    shared.add_argument("--seed", type=int, default=seed)
    return shared


class Contenders:
    def __init__(self, args: argparse.Namespace, **evaluation: Any) -> None:
        self.args, self.device = args, process_state().device
        self.folder = prepare_output_dir(args.output_dir, True)
        self.ours: Any = load_pipeline(args.folder).to(self.device)
        self.ours.unet = self.ours.base.quickened().unet.to(memory_format=torch.channels_last)
        self.evaluator = make_evaluator(
            args.dataset_name, self.ours.image_shape, args.judge, args.num_reference, seed=args.seed, **evaluation
        )

    def _images(self, count: int) -> LabelledImages:
        images = load_labelled_images(
            self.args.dataset_name, self.ours.image_shape, DataOptions(), max_images=count, seed=0
        )
        return images.in_units(*self.ours.base.units)

    def prepare(self, rival: str, variant: Any) -> Maker:
        """`variant` is the block to steer, or the rate to fine-tune at."""
        path = self.folder / "fits" / f"{rival}-{variant}"
        path.parent.mkdir(exist_ok=True)
        flips = self.args.random_flip
        if rival == "steering":
            if not path.exists():
                images = self._images(2000 if self.device.type == "cpu" else 4096)
                save_file({"directions": find_directions(self.ours.base, variant, images)}, path)
            return partial(steered, self.ours, variant, load_file(path)["directions"].to(self.device))
        if rival == "fine-tuning":
            if not path.exists():
                size, images = 32 if self.device.type == "cpu" else 64, self._images(20_000)
                level = (self.ours.settings.guided_sigma_min * self.ours.settings.guided_sigma_max) ** 0.5
                fine_tune(self.ours.base, images, variant, size, level, flips, self.args.fit_seconds).save_pretrained(
                    path
                )
            unet = UNet2DModel.from_pretrained(path, torch_dtype=self.ours.unet.dtype)
            return partial(fine_tuned, self.ours, unet.to(self.device, memory_format=torch.channels_last))
        if not path.exists():
            quick: dict[str, Any] = {
                "num_background": 0,
                "num_trials": 0,
                "max_train_steps": 2200,
                "train_batch_size": 256,
            }
            fit_classifier(
                self.ours, self.args.dataset_name, output_dir=path, guidance_only=True, random_flip=flips, **quick
            )
        return partial(classifier_guided, attach_guidance(self.ours, path).to(self.device))


def tuned_path(output_dir: str, rival: str) -> Path:
    """The file of its `variant`, and of its settings for each budget of calls."""
    return Path(output_dir, f"tuned-{rival}.json")
