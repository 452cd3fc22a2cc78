"""Small folders and tables, and the ways to read them."""

from datasets import Dataset
from PIL import Image
from toys import stored

from diffusers_geoguide.data.loading import load_labelled_images
from diffusers_geoguide.data.samples import open_samples
from diffusers_geoguide.options import DataOptions


def load(source, shape=(1, 8, 8), max_images=1000, class_names=None, takes_numbers=False, **options):
    options = DataOptions(progress=False, **options)
    return load_labelled_images(
        source, shape, options, max_images=max_images, seed=0, class_names=class_names, takes_numbers=takes_numbers
    )


def unlabelled(source):
    return open_samples(source, DataOptions(), None)[0]


def counts(images):
    return dict(zip(images.class_names, images.class_counts.tolist(), strict=True))


def write(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "red").save(root / path)
    return root


def table(**columns):
    rows = len(next(iter(columns.values())))
    return Dataset.from_dict({"img": [Image.new("L", (8, 8), row) for row in range(rows)], **columns})


def shaded(root, *paths):
    """Each picture's grey level is its place in `paths`."""
    for level, path in enumerate(paths):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), level).save(root / path)
    return root


def members(images):
    """The grey levels of each class's pictures."""
    levels = stored(images)[images.rows.numpy(), 0, 0, 0]
    return {name: sorted(levels[images.labels == label].tolist()) for label, name in enumerate(images.class_names)}


def lines(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(rows) + "\n", "utf-8")
