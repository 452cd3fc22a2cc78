"""The app's actions, called directly and through a server on loopback. `examples/checks/app.py` uses a browser."""

import base64
import io
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from html import unescape
from pathlib import Path
from urllib.parse import urlsplit

import gradio
import httpx
import numpy as np
import psutil
import pytest
from datasets import Dataset
from gradio_client import Client, handle_file
from PIL import Image, ImageDraw
from torch import tensor
from toys import NAMES, bars_dataset, gaussian_base, judge

from diffusers_geoguide import fit_gegm, fit_linear, load_pipeline
from diffusers_geoguide.app import uploads
from diffusers_geoguide.app.actions import Actions, Request
from diffusers_geoguide.app.choices import offered
from diffusers_geoguide.app.page import CHANGE, REPAINT, build, serving
from diffusers_geoguide.base import frozen
from diffusers_geoguide.cli import app, main
from diffusers_geoguide.sampling.generation import image_generator

TESTS = Path(__file__).parents[1]
ROW, BOTH = {"": ["row"]}, {"": ["row", "column"]}


def files(html):
    """What a click on each image saves, by name."""
    links = re.findall(r'href="data:image/png;base64,([^"]*)" download="([^"]*)"', html)
    return [(name, base64.b64decode(content)) for content, name in links]


def shown(html):
    return np.stack([np.asarray(Image.open(io.BytesIO(content), formats=["PNG"])) for _, content in files(html)])


def written(folder):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.glob("images/*.png"))])


def stroke(colour="black"):
    """On a clear layer of the canvas's size. It touches columns 2 to 5 of rows 3 and 4."""
    layer = Image.new("RGBA", (512, 512))
    ImageDraw.Draw(layer).rectangle((2 * 64 + 30, 3 * 64 + 60, 5 * 64 + 1, 4 * 64 + 2), fill=colour)
    return layer


@pytest.fixture(scope="module")
def folder(_fitted, tmp_path_factory):
    _fitted["gegm"].save_pretrained(folder := tmp_path_factory.mktemp("app") / "model")
    return folder


@pytest.fixture(scope="module")
def actions(folder):
    loading = {"folder": str(folder), "example": "cifar10", "dtype": None}
    pipeline = app.load(**loading)
    return Actions(pipeline, app.setup_code(pipeline, **loading))


@pytest.fixture(scope="module")
def picture(actions, tmp_path_factory):
    """An output of the app, as it is downloaded."""
    name, content = files(actions.sample(Request(ROW), 1).html)[0]
    (path := tmp_path_factory.mktemp("downloads") / name).write_bytes(content)
    return str(path)


@pytest.fixture(scope="module")
def client(actions):
    with serving(build(actions, "bars"), "127.0.0.1", None) as url:
        yield Client(url, verbose=False, analytics_enabled=False)


@pytest.mark.parametrize("seed", ["0", "42"])
def test_a_seed_gives_the_command_lines_images(actions, folder, tmp_path, seed):
    flags = f"--class_label row column --num_images_per_label 3 --eta 1.5 --seed {seed} --output_dir {tmp_path}"
    main(["sample", "--pretrained_model_name_or_path", str(folder), *flags.split()])
    assert np.array_equal(shown(actions.sample(Request(BOTH, 1.5, seed), 3).html), written(tmp_path))


def test_an_empty_seed_is_chosen_anew_and_each_images_seed_draws_it_again(actions):
    first, *others = (actions.sample(Request(ROW, seed=seed), 3).html for seed in ("", " ", None))
    assert len({first, *others}) == 3
    for seed, image in zip(re.findall(r"<span>seed ([\d:]+)", first), shown(first), strict=True):
        again = shown(actions.sample(Request(ROW, seed=seed), 1).html)[0]
        assert np.abs(again.astype(int) - image).max() <= 1


@pytest.mark.parametrize("kind", ["sample", "sweep", "change", "repaint"])
def test_the_python_repeats_the_images_and_their_confidence(actions, picture, tmp_path, monkeypatch, kind):
    request = Request(BOTH, 1.2, "7:2")
    html, code = {
        "sample": lambda: actions.sample(request, 2),
        "sweep": lambda: actions.sweep(request),
        "change": lambda: actions.edit(request, picture),
        "repaint": lambda: actions.edit(request, picture, [stroke()]),
    }[kind]()
    monkeypatch.chdir(tmp_path)
    for name, content in files(html):
        Path(name).write_bytes(content)
    exec(code, scope := {})
    images = np.stack(scope["images"])
    if kind == "sweep":  # The page has a row for each label.
        images = np.concatenate([images[::2], images[1::2]])
    assert np.array_equal(shown(html)[-len(images) :], images)
    if kind == "sample":
        exec(code.replace(").images", ").confidence"), scope)
        assert [*map(float, re.findall(r"confidence ([\d.]+)%", html))] == pytest.approx(
            100 * scope["images"], abs=0.11
        )


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_the_python_keeps_the_precision_that_the_command_chose(folder, monkeypatch, dtype):
    monkeypatch.setattr(frozen, "LARGE_NETWORK", 0)
    monkeypatch.setattr(frozen, "has_bfloat16", lambda _: True)
    loading = {"folder": str(folder), "example": "cifar10", "dtype": dtype}
    pipeline = app.load(**loading)
    html, code = Actions(pipeline, app.setup_code(pipeline, **loading)).sample(Request(ROW), 2)
    exec(code, scope := {})
    assert scope["pipe"].base.precision == "bfloat16"
    assert np.array_equal(shown(html), np.stack(scope["images"]))


def test_a_sweep_takes_one_seed_from_unguided_to_each_class(actions):
    html = actions.sweep(Request({"": NAMES}, 2, "3")).html
    rows = shown(html).reshape(3, 5, 8, 8)
    assert re.findall(r"<b>eta (.*?)<", html) == ["0", "0.5", "1", "1.5", "2"] * 3
    assert np.ptp(rows[:, 0], axis=0).max() <= 1
    assert judge(tensor(rows[:, -1] / 255).float()).tolist() == [0, 1, 2]


def test_a_downloaded_image_comes_back_with_its_exact_pixels(actions, picture):
    drawn = shown(actions.sample(Request(ROW), 1).html)[0]
    before, after = shown(actions.edit(Request({"": ["column"]}, eta=0), picture).html)
    assert np.array_equal(before, drawn) and np.array_equal(after, drawn)


def test_a_photo_is_edited_upright_and_cropped(actions, tmp_path):
    photo, exif = Image.new("L", (32, 16)), Image.Exif()
    photo.paste(255, (0, 0, 16, 16))
    exif[274] = 6  # Its left is the top.
    photo.save(tmp_path / "photo.jpg", exif=exif)
    before = shown(actions.edit(Request(ROW, eta=0), str(tmp_path / "photo.jpg")).html)[0]
    assert before[:3].min() > 240 and before[5:].max() < 15


@pytest.mark.parametrize("colour", ["black", "white", (200, 0, 0, 40)])
def test_only_the_stroke_is_repainted(actions, picture, colour):
    layers = [Image.new("RGBA", (512, 512)), stroke(colour)]
    before, mask, after = shown(actions.edit(Request({"": ["column"]}), picture, layers).html)
    touched = np.zeros((8, 8), bool)
    touched[3:5, 2:6] = True
    assert np.array_equal(mask, 255 * touched)
    assert (after != before)[touched].any() and not (after != before)[~touched].any()


@pytest.mark.parametrize("layers", [[], [Image.new("RGBA", (512, 512), (255, 255, 255, 0))]])
def test_no_stroke_is_refused(actions, picture, layers):
    with pytest.raises(ValueError, match="Nothing is painted"):
        actions.edit(Request(ROW), picture, layers)


@pytest.mark.parametrize(
    ("asked", "repeats", "message"),
    [
        (Request({"": []}), 1, "Nothing is chosen"),
        (Request(BOTH), 17, "34 images, and the limit is 32"),
        (Request({"": ["row"] * 33}), 1, "33 images"),
        (Request(ROW), 0, "images of each"),
        (Request(ROW, eta=float("nan")), 1, "eta"),
        (Request(ROW, eta=3.5), 1, "from 0 to 3"),
        *((Request(ROW, seed=seed), 1, "The seed is") for seed in ("-1", "1.5", "lucky", "9" * 5000)),
    ],
)
def test_a_bad_request_is_refused_before_any_work(actions, asked, repeats, message):
    with pytest.raises(ValueError, match=message):
        actions.sample(asked._replace(report=lambda *_: pytest.fail("It began to draw.")), repeats)


def test_bad_uploads_are_refused(actions, picture, tmp_path, monkeypatch):
    (tmp_path / "notes.png").write_text("not a picture")
    (tmp_path / "cut.png").write_bytes(Path(picture).read_bytes()[:60])
    for path, message in (None, "Upload one"), (tmp_path / "notes.png", "damaged"), (tmp_path / "cut.png", "damaged"):
        with pytest.raises(ValueError, match=message):
            actions.edit(Request(ROW), path)
    monkeypatch.setattr(uploads, "MAX_PIXELS", 63)
    with pytest.raises(ValueError, match="smaller copy"):
        actions.edit(Request(ROW), picture)


def test_progress_rises_through_a_sweep(actions):
    reports = []
    actions.sweep(Request(ROW, report=lambda share, _: reports.append(share)))
    assert reports == sorted(set(reports)) and reports[0] == 0 and 0.9 < reports[-1] < 1
    assert "progress_bar" not in vars(actions.pipeline)


def test_class_names_stay_text(base):
    names = ["<b>row</b>", "a/../'b' \"c\"", "${x} {{y}}"]
    pipeline = fit_linear(base, bars_dataset((20, 20, 20), names=names), num_trials=0, progress=False)
    html, code = Actions(pipeline, "import torch").sample(Request(offered(pipeline.classes)), 1)
    assert [*map(unescape, re.findall(r"<b>([^<]*)</b>", html))] == names
    assert all(re.fullmatch(r"[\w.-]+", name) for name, _ in files(html))
    exec(code, scope := {"pipe": pipeline})
    assert scope["labels"] == names


@pytest.mark.filterwarnings("ignore:.*better than")
def test_attributes_get_menus_and_a_number_gets_a_slider(base):
    data = bars_dataset((40, 40, 40))
    data = data.add_column("tone", ["pale", "dark"] * 60).add_column("size", np.linspace(0.1234, 7.6543, 120).tolist())
    pipeline = fit_gegm(
        base,
        data,
        label_column=["label", "tone", "size"],
        max_train_steps=2,
        num_draws=100,
        num_background=0,
        num_trials=0,
        progress=False,
    )
    assert "label+tone" in pipeline.classes.attributes
    page = build(Actions(pipeline, "import torch"), "")
    controls = {getattr(part, "label", None): part for part in page.blocks.values()}
    assert [name for name, part in controls.items() if isinstance(part, gradio.Dropdown)] == ["label", "tone"]
    assert (controls["size"].minimum, controls["size"].maximum) == (0.13, 7.65)

    def labels(*values):
        exec(client.predict(*values, 1, "0", 1, api_name="/draw")[1], scope := {"pipe": pipeline})
        return scope["labels"]

    with serving(page, "127.0.0.1", None) as url:
        client = Client(url, verbose=False, analytics_enabled=False)
        assert labels(["row", "square"], ["dark"], True, 2.5) == [
            {"label": name, "tone": "dark", "size": 2.5} for name in ("row", "square")
        ]
        assert labels([], ["pale"], False, 2.5) == [{"tone": "pale"}]
        assert labels([], [], True, 7.65) == [{"size": 7.65}]


def test_a_concept_is_its_one_class(base):
    pipeline = fit_linear(
        base, bars_dataset((30, 0, 0)).remove_columns("label"), concept="row", num_trials=0, progress=False
    )
    assert offered(pipeline.classes) == ROW
    drawn = pipeline("row", generator=image_generator(0, 0)).images
    assert np.array_equal(shown(Actions(pipeline, "").sample(Request(ROW), 1).html), np.stack(drawn))


def test_a_classifier_free_model_has_no_confidence_null_class_or_edits():
    actions = Actions(load_pipeline(TESTS / "saved" / "format-2" / "classifier-free"), "")
    chosen = offered(actions.pipeline.classes)
    assert chosen == {"": actions.pipeline.class_names}
    assert "confidence" not in actions.sample(Request(chosen), 1).html
    assert "edit" not in [function.api_name for function in build(actions, "").fns.values()]


@pytest.mark.filterwarnings("ignore:.*better than")
def test_models_that_it_cannot_show_are_refused():
    with pytest.raises(ValueError, match="no saved class guidance"):
        Actions(load_pipeline(TESTS / "saved" / "format-2" / "calibrated"), "")
    vectors = Dataset.from_dict({"x": np.random.default_rng(0).normal(size=(40, 2)), "label": np.arange(40) % 2})
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        Actions(fit_linear(gaussian_base([1.0, 1.0]), vectors, num_trials=0, progress=False), "")


def test_requests_at_once_give_their_lone_results(actions, client):
    asked = [(["row"], 1.0, "1", 2), (["column", "square"], 0.5, "2", 1)]
    lone = [actions.sample(Request({"": names}, eta, seed), repeats) for names, eta, seed, repeats in asked]
    jobs = [client.submit(*values, api_name="/draw") for values in asked]
    assert [job.result() for job in jobs] == [(html, code.strip()) for html, code in lone]
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(lambda row: actions.sample(Request({"": row[0]}, *row[1:3]), row[3]), asked)] == lone


def test_the_page_passes_on_strokes_and_shows_errors_plainly(actions, client, picture, tmp_path):
    stroke().save(tmp_path / "stroke.png")
    canvas = {"background": None, "layers": [handle_file(tmp_path / "stroke.png")], "composite": None}

    def edit(kind, canvas):
        return client.predict(["row"], 1, "0", handle_file(picture), kind, canvas, api_name="/edit")[0]

    assert edit(REPAINT, canvas) == actions.edit(Request(ROW), picture, [stroke()]).html
    assert edit(CHANGE, canvas) == actions.edit(Request(ROW), picture).html
    assert "Nothing is painted" in edit(REPAINT, canvas | {"layers": []})
    html, code = client.predict(["row"], 1, "<i>", api_name="/sweep")
    assert 'role="alert"' in html and "&lt;i&gt;" in html and not code


def test_with_no_flags_it_is_private_whatever_the_environment_says(folder, monkeypatch, capsys):
    settings = {"SHARE": "True", "SERVER_NAME": "127.0.0.2", "ANALYTICS_ENABLED": "True"}
    for name, value in settings.items():
        monkeypatch.setenv(f"GRADIO_{name}", value)
    monkeypatch.setattr(gradio.networking, "setup_tunnel", lambda **_: pytest.fail("It made a public link."))
    monkeypatch.setattr(gradio.analytics, "version_check", lambda: pytest.fail("It called home."))
    monkeypatch.setattr(gradio.analytics, "_do_analytics_request", lambda *_, **__: pytest.fail("It called home."))
    seen = {}

    def look(page):
        url = re.search(r"http\S+/", capsys.readouterr().out)[0]
        sockets = (found for found in psutil.Process().net_connections() if found.status == psutil.CONN_LISTEN)
        seen["addresses"] = {found.laddr.ip for found in sockets if found.laddr.port == urlsplit(url).port}
        seen["analytics"], seen["link"] = httpx.get(f"{url}config").json()["analytics_enabled"], page.share_url

    monkeypatch.setattr(gradio.Blocks, "block_thread", look)
    main(["app", str(folder)])
    assert seen == {"addresses": {"127.0.0.1"}, "analytics": False, "link": None}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("./missing", "not a folder with a saved pipeline"),
        ("--server_port 70000", "from 1 to 65535"),
        ("a/b --pretrained_model_name_or_path c/d", "shows one model"),
        ("", r"\[app\]"),
    ],
)
def test_the_command_refuses_before_it_loads(monkeypatch, arguments, message):
    monkeypatch.setattr(app, "find_spec", lambda _: None)
    monkeypatch.setattr(app, "load", lambda **_: pytest.fail("It began to load."))
    with pytest.raises(SystemExit, match=message):
        main(["app", *shlex.split(arguments)])


def test_the_manuals_commands_and_space_start_the_app(monkeypatch):
    """They never return, so the test of the manual leaves them to this one."""
    started = []
    monkeypatch.setattr(app, "run", lambda **flags: started.append((flags["model"], flags["server_name"])))
    page = (TESTS.parent / "docs" / "app.md").read_text()
    for command in re.findall(r"^geoguide (.*)", page, re.MULTILINE):
        main(shlex.split(command, comments=True))
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], {})
    assert started == [(None, "127.0.0.1"), ("my-folder", "127.0.0.1"), ("my-name/my-model", "0.0.0.0")]
