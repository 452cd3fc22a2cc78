"""Small stand-ins for the models and data that the manual and the examples name."""

import shutil

import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler
from hub_server import TOKEN
from toys import pictures, save_transformer, seeded, small_unet, to_dataset

from diffusers_geoguide import cli, fit_gegm
from diffusers_geoguide.fitting import calibrate, extend, fit
from diffusers_geoguide.options import OutputOptions
from diffusers_geoguide.pipelines import loading

BASE, CLASSES = "google/ddpm-cifar10-32", ["cat", "deer", "horse", "ship"]
# Every run is cut to these sizes.
LIMITS = {"max_train_steps": 2, "train_batch_size": 4, "max_images": 60, "num_draws": 20, "num_paths": 4}
LIMITS |= {"num_samples": 8, "num_reference": 20}


@pytest.fixture(scope="module")
def world(hub, tmp_path_factory):
    root, samples = tmp_path_factory.mktemp("world"), torch.rand(48, 3, 8, 8, generator=seeded()) * 2 - 1
    data = to_dataset(samples, torch.arange(48) % 4, CLASSES)
    data.save_to_disk(root / "uoft-cs" / "cifar10")
    described = data.add_column("kind", ["car", "bus"] * 24).add_column("colour", ["red"] * 24 + ["blue"] * 24)
    described.add_column("contrast", torch.linspace(0.1, 0.4, 48).tolist()).save_to_disk(root / "my-data")
    for index, picture in enumerate(pictures(samples[:18])):
        folder = root / ["photos/cat", "photos/dog", "more-photos/fox"][index % 3]
        folder.mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{index}.png")
    shutil.copytree(root / "more-photos" / "fox", root / "my-pictures")
    pictures(samples[:1])[0].save(root / "deer.png")
    save_transformer(root / "facebook" / "dinov2-small")
    DDPMPipeline(small_unet(in_channels=3, out_channels=3), DDPMScheduler()).save_pretrained(root / "my-base")
    hub.put(BASE, root / "my-base")
    pipeline = fit_gegm(BASE, data, output_dir=root / "my-folder", max_train_steps=2, num_draws=20, num_background=0)
    pipeline.save_pretrained(root / "example", guidance_only=True)
    return root


@pytest.fixture
def brief(world, tmp_path, monkeypatch):
    check = OutputOptions.__post_init__

    def cut(options):
        check(options)
        refused = {"num_draws"} if vars(options).get("net") == "standalone" else set()
        vars(options).update({name: LIMITS[name] for name in (LIMITS.keys() - refused) & vars(options).keys()})

    monkeypatch.setattr(OutputOptions, "__post_init__", cut)
    for module in calibrate, extend, fit:
        monkeypatch.setattr(module, "affordable", lambda *_: 12)
    for module in cli.labels, loading:
        monkeypatch.setattr(module, "EXAMPLE_FOLDER", world / "example")
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.chdir(shutil.copytree(world, tmp_path / "work"))
