"""Time `geoguide sample` on 100 CIFAR-10 images beside another release's, each with its own defaults.

    git worktree add ../release 364166e
    python examples/benchmarks/speed/against_release.py ../release

Start-up is the time of a run of one image in one step, and is taken off.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from measuring import seconds

from diffusers_geoguide.text import markdown_table


def sample(checkout: Path, *flags: object) -> None:
    """Python imports the package from the working directory first."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "diffusers_geoguide", "sample", "--output_dir", folder, *map(str, flags)]
        subprocess.run(command, cwd=checkout, check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("release", type=Path, help="a checkout of the other release")
    rows = []
    for name, checkout in {"the other": parser.parse_args().release, "this": Path(__file__).parents[3]}.items():
        least = partial(sample, checkout, "--class_label", 0, "--num_images_per_label", 1, "--num_inference_steps", 1)
        least()  # This downloads the base, and compiles the modules.
        start = seconds(least)
        whole = seconds(partial(sample, checkout, "--class_label", *range(10), "--num_images_per_label", 10))
        rows.append((name, f"{start:.1f}", f"{whole - start:.1f}"))
    print(markdown_table(["release", "start-up, s", "100 images, s"], rows))


if __name__ == "__main__":
    main()
