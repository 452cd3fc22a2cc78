"""Use `geoguide app` in Chromium, at a laptop's size and a phone's, and save screenshots to look at.

It needs `pip install playwright`, and `chromium` on the PATH. Other arguments go to the app, such as a model's folder.
"""

import argparse
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Locator, Page, Route, expect, sync_playwright

SCREENS = {"laptop": (1280, 800), "phone": (390, 844)}
SHOWN = "result => [...result.querySelectorAll('img, .problem')].map(one => one.outerHTML).join()"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def press(page: Page, name: str) -> Locator:
    """Returns the result, once it is new."""
    result = page.locator(".result:visible").first
    before = result.evaluate(SHOWN)
    page.get_by_role("button", name=name, exact=True).click()
    is_new = f"([result, old]) => ![old, ''].includes(({SHOWN})(result))"
    page.wait_for_function(is_new, arg=[result.element_handle(), before])
    return result


def save(page: Page, link: Locator, path: Path) -> np.ndarray:
    with page.expect_download() as download:
        link.click()
    download.value.save_as(path)
    return np.atleast_3d(np.asarray(Image.open(path)))


def use(page: Page, folder: Path) -> None:
    def photograph(name: str) -> None:
        page.wait_for_timeout(700)
        page.screenshot(path=folder / f"{name}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"{name} is wider than the screen"

    page.get_by_label("Seed").wait_for()
    photograph("start")
    result = press(page, "Draw")
    expect(result.locator("figure")).to_have_count(4)
    page.get_by_text("The Python that repeats this").first.click()
    expect(page.locator(".cm-content:visible")).to_contain_text("import torch")
    photograph("samples")
    drawn = save(page, result.locator("a").first, folder / "drawn.png")

    page.get_by_role("tab", name="Sweep of eta").click()
    expect(press(page, "Sweep").locator("figure")).to_have_count(5)
    photograph("sweep")

    page.get_by_role("tab", name="Your picture").click()
    expect(press(page, "Edit")).to_contain_text("Upload one first")
    page.locator(".upload input[type=file]").set_input_files(folder / "drawn.png")
    expect(page.locator(".result:visible figure")).to_have_count(1)
    result = press(page, "Edit")
    assert np.array_equal(save(page, result.locator("a").first, folder / "before.png"), drawn)
    photograph("change")

    page.get_by_label("Repaint a part").check()
    canvas = page.locator("canvas:visible").first
    canvas.wait_for()
    page.wait_for_timeout(2000)  # The editor does not say when it has loaded its picture.
    expect(press(page, "Edit")).to_contain_text("Nothing is painted")
    photograph("no-stroke")
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    assert box
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    page.mouse.move(x - 40, y)
    page.mouse.down()
    page.mouse.move(x + 40, y, steps=8)
    page.mouse.up()
    links = press(page, "Edit").locator("a")
    photograph("repaint")
    mask, after = (save(page, links.nth(index), folder / name) for index, name in [(1, "mask.png"), (2, "after.png")])
    changed, white = (after != drawn).any(2), mask[..., 0] > 0
    assert changed[white].any() and not changed[~white].any() and 0 < white.mean() < 0.5

    page.get_by_label("Seed").fill("")
    assert np.array_equal(save(page, press(page, "Edit").locator("a").nth(1), folder / "mask.png"), mask)
    page.get_by_role("button", name="Clear canvas").click()
    expect(page.locator(".result:visible figure")).to_have_count(1)
    page.wait_for_timeout(2000)
    expect(press(page, "Edit")).to_contain_text("Nothing is painted")
    photograph("cleared")


def turn_away(seen: list[str], route: Route, *_: object) -> None:
    seen.append(route.request.url)
    route.abort()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("out/app"))
    parser.add_argument("--screens", nargs="+", choices=SCREENS, default=list(SCREENS))
    args, others = parser.parse_known_args()
    command = [sys.executable, "-m", "diffusers_geoguide", "app", *others]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as app, sync_playwright() as playwright:
        try:
            found = app.stdout and re.search(r"http\S+/", app.stdout.readline())
            assert found, "The app did not start."
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
            outside: list[str] = []
            for screen in args.screens:
                (folder := args.output_dir / screen).mkdir(parents=True, exist_ok=True)
                width, height = SCREENS[screen]
                page = browser.new_page(viewport={"width": width, "height": height}, is_mobile=screen == "phone")
                page.set_default_timeout(60_000)
                page.route(re.compile(f"^(?!{re.escape(found[0])})http"), partial(turn_away, outside))
                page.goto(found[0])
                use(page, folder)
                page.close()
                print(f"The {screen} passed. Its screenshots are in {folder}.")
            assert not outside, f"The page asked other hosts for {outside}."
        finally:
            app.terminate()


if __name__ == "__main__":
    main()
