"""The notebook's cells run in order on the digits, with short training."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from diffusers_geoguide import load_pipeline

pytest_plugins = ["stand_ins"]

NOTEBOOK = Path(__file__).parents[1] / "examples" / "pictures_to_dataset.ipynb"
CELLS = [cell for cell in json.loads(NOTEBOOK.read_bytes())["cells"] if cell["cell_type"] == "code"]


def test_the_notebook_stores_no_outputs():
    assert CELLS and not any(cell["outputs"] or cell["execution_count"] for cell in CELLS)


@pytest.mark.filterwarnings("ignore:.*better than chance")
def test_the_notebook_goes_from_a_folder_to_guidance_edits_and_a_data_set(brief):
    scope = {}
    for cell in CELLS:
        exec(compile("".join(cell["source"]), cell["id"], "exec"), scope)

    assert load_pipeline("out/notebook/guidance").class_names == list("0123456789")
    before, after, repainted = (np.stack(scope[name]) for name in ("before", "after", "repainted"))
    assert np.array_equal(before, [np.asarray(Image.open(path)) for path in scope["real"]])
    assert (after != before).any()
    assert np.array_equal(repainted[:, :4], before[:, :4]) and (repainted[:, 4:] != before[:, 4:]).any()
    assert Counter(scope["data"]["label"]) == dict.fromkeys(range(10), 20)
