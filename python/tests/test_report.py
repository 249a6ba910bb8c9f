"""The page of `--report`."""

import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import safetensors.torch
from PIL import Image

from atca.exporting import modelfile
from harness import FIXTURES, waves
from layouts import noise, save_model

TINY = FIXTURES / "format-1/model.safetensors"
NAME = """=a,"b" 'c' <script>alert(1)<&amp;"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]

    def pictures(self, title):
        """`[channel and frame, row, column]`, as shares of the colour scale."""
        files = (base64.b64decode(img["src"].split(",")[1]) for img in self.all("img") if img["alt"] == title)
        return np.stack([Image.open(io.BytesIO(file)) for file in files]) / 255


@pytest.mark.full
def test_the_pictures_are_those_of_the_run_and_nothing_is_loaded(atca):
    atca("solve", "shallow-water", "-o", "data.npz", "--samples=1", "--rollout=1")
    out = atca.run("shallow-water", "data.npz", "--rollout=3", "--report=page.html")
    page = Page(atca.folder / "page.html")
    by_cell = np.ones((1, *(64 // side for side in out["steps"].shape[2:])))
    height, depths, difficulty = out["prediction"][0, :, 0], out["steps"][0], out["difficulty"][0]
    expected = {
        "Prediction": (height - height.min()) / np.ptp(height),
        "Depth": np.kron(depths / depths.max(), by_cell),
        "Difficulty": np.kron(difficulty / difficulty.max(), by_cell),
    }
    for title, shares in expected.items():
        assert np.abs(page.pictures(title)[: len(shares)] - shares).max() < 0.51 / 255, title
    assert [(slider["type"], slider["max"]) for slider in page.all("input")] == [("range", "2")]
    links = [value for _, attributes in page.elements for key, value in attributes.items() if key in ("src", "href")]
    assert all(link.startswith("data:image/png") for link in links)


@pytest.mark.parametrize("command", [["bench", "--batch=1"], ["eval"], ["eval", "--rollout=2"]], ids=str)
@pytest.mark.full
def test_the_error_is_that_of_the_rollout_and_each_row_is_on_both_charts(atca, command):
    atca("solve", "burgers", "-o", "data.npz", "--samples=2", "--rollout=2")
    flags = ["--data=data.npz", "--uniform=1,2", "--budget=1", "--policy=learned", "--rounds=1", "--report=page.html"]
    record, page = atca.json(*command, "burgers", *flags), Page(atca.folder / "page.html")
    assert len(page.all("circle")) == 2 * len(record["rows"] + record.get("bases", []))
    assert {"MFLOP a sample", "ms a sample", "pooled error, %", "Where the time goes"} <= set(page.texts)
    error = np.abs(
        atca.run("burgers", "data.npz", "--rollout=2")["prediction"] - atca.load("data.npz")["solution"][:, 1:]
    )
    assert np.abs(page.pictures("Error") - error[0] / error[0].max()).max() < 0.51 / 255


@pytest.mark.parametrize("command", [["bench", "--batch=1"], ["eval"], ["eval", "--rollout=2"]], ids=str)
@pytest.mark.parametrize("rivals", [1, 2])
def test_the_page_opens_with_the_answer_that_the_command_ends_with(atca, command, rivals):
    data = atca.save("data.npy", waves(6, 32).reshape(2, 3, 1, 32))
    flags = ["--data", data, *["--against", TINY] * rivals, "--uniform=1", "--budget=1", "--report=page.html"]
    printed = atca(*command, TINY, *flags, "--rounds=1").stdout
    texts = [text for text in Page(atca.folder / "page.html").texts if text]
    assert printed.splitlines()[-1] in texts[: texts.index("uniform")]


@pytest.mark.parametrize("model", ["synthetic-small", "kdv"])
@pytest.mark.full
def test_a_model_without_errors_or_without_patches_has_a_page(atca, model):
    atca(
        "bench",
        model,
        "--uniform=1",
        "--batch=1",
        "--rounds=1",
        "--report=page.html",
        *["--samples=1"] * (model == "kdv"),
    )
    page = Page(atca.folder / "page.html")
    assert page.all("circle") and page.pictures("Prediction").std() > 0


@pytest.mark.parametrize("command", ["run", "eval", "bench"])
def test_names_stay_text(atca, command):
    model, data = f"{NAME}.safetensors", atca.save(f"{NAME}.npy", waves(6, 32).reshape(2, 3, 1, 32))
    manifest = modelfile.manifest_of(TINY) | {"name": NAME}
    modelfile.write(manifest, safetensors.torch.load_file(TINY), atca.folder / model)
    measure = ["--data", data, "--against", model, "--uniform=1", "--budget=1", "--rounds=1"]
    flags = {
        "run": [data, "--axes=stcx", "-o", f"{NAME}.npz"],
        "eval": [*measure, "--policy=learned"],
        "bench": [*measure, "--batch=1"],
    }
    atca(command, model, *flags[command], "--report=page.html")
    page = Page(atca.folder / "page.html")
    assert f"atca {command}: {NAME}" in page.texts and any(f"{NAME}.np" in text for text in page.texts)
    assert not any(
        "alert" in script for script in re.findall(r"<script>[^<]*", (atca.folder / "page.html").read_text())
    )


def test_a_page_adds_little_memory_to_a_small_run(atca):
    command = ["run", "burgers", atca.save("in.npy", waves(1)), "-o", "out.npz"]
    assert atca.peak_kib(*command, "--report=page.html") < atca.peak_kib(*command) + 20_000
    assert {"uniform K=4", "learned b=1"} <= set(Page(atca.folder / "page.html").texts)


@pytest.mark.full
def test_a_large_run_is_not_repeated_at_other_efforts(atca):
    np.savez(atca.folder / "in.npz", u=noise(1, 2, 1, 512, 512), dt=0.5)
    atca("run", "navier-stokes", "in.npz", "--axes=stcxy", "--budget=0.05", "-o", "out.npz", "--report=page.html")
    page = Page(atca.folder / "page.html")
    assert "learned b=0.05" in page.texts and "uniform K=4" not in page.texts and not page.all("circle")
    assert any("some are left out" in text for text in page.texts)


@pytest.mark.parametrize(("side", "frames"), [(2048, 5), (256, 40)])
@pytest.mark.full
def test_a_page_of_noise_stays_under_ten_megabytes(atca, side, frames):
    np.savez(atca.folder / "in.npz", u=noise(1, frames + 1, 1, side, side), dt=0.5)
    flags = ["--axes=stcxy", f"--rollout={frames}", "-o", "out.npz", "--report=page.html"]
    atca("run", save_model(atca, [8, 8]), "in.npz", *flags)
    assert Page(atca.folder / "page.html").pictures("Error").shape[1:] == (256, 256)
    assert (atca.folder / "page.html").stat().st_size < 10e6


def test_a_page_replaces_no_other_file_of_its_command(atca):
    before = (atca.folder / atca.save("in.npy", waves(1, 32))).read_bytes()
    for name in ("in.npy", "out.npz"):
        assert name in atca.refuses("run", TINY, "in.npy", "-o", "out.npz", "--report", name)
    assert (atca.folder / "in.npy").read_bytes() == before and not (atca.folder / "out.npz").exists()


# It runs in a frame of the given width, since a headless window cannot be as narrow as a phone.
READER = """<iframe src="page.html" style="width: WIDTHpx; height: 800px" onload="read(this.contentDocument)"></iframe>
<script>
function read(page) {
  const shown = selector => [...page.querySelectorAll(selector)].filter(one => one.getClientRects().length);
  const pick = (id, value) => {
    page.getElementById(id).value = value;
    page.getElementById(id).dispatchEvent(new Event("input"));
    return {
      pictures: Object.fromEntries(shown(".panels img").map(picture => [picture.alt, picture.src])),
      charts: shown(".charts figure").map(chart => chart.ariaLabel),
      frame: shown("output span").map(span => span.textContent),
    };
  };
  const collisions = shown(".charts svg").flatMap(chart => {
    const texts = [...chart.querySelectorAll("text")].map(text => [text.textContent, text.getBoundingClientRect()]);
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom - 1 && b.top < a.bottom - 1;
    return texts.flatMap(([a, own], n) => texts.slice(0, n).filter(([, box]) => meet(own, box)).map(([b]) => a + b));
  });
  const views = [pick("frame", 2), pick("frame", 0), pick("channel", 3)];
  const overflow = page.documentElement.scrollWidth - page.documentElement.clientWidth;
  const tags = [...page.querySelector(".charts svg").querySelectorAll("text")].map(text => text.textContent.trim());
  document.body.textContent = JSON.stringify({ views, collisions, overflow, tags });
}
</script>"""


@pytest.mark.full
def test_a_reader_picks_a_frame_and_a_channel_on_a_wide_screen_and_a_narrow_one(atca):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    atca("solve", "euler", "-o", "data.npz", "--grid=64", "--samples=2", "--rollout=3")
    record = atca.json("eval", "euler", "--data=data.npz", "--rollout=3", "--rounds=1", "--report=page.html")
    page, truth = Page(atca.folder / "page.html"), atca.load("data.npz")["solution"][0, 1:, 3]
    assert np.abs(page.pictures("Truth")[9:] - (truth - truth.min()) / np.ptp(truth)).max() < 0.51 / 255
    assert len(page.all("table")) >= 4 and not page.all("pre")

    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files", "--dump-dom"]
    flags += [f"--user-data-dir={atca.folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    for width in (1200, 360):
        (reader := atca.folder / "reader.html").write_text(READER.replace("WIDTH", str(width)))
        dom = subprocess.run([chromium, *flags, reader.as_uri()], capture_output=True, text=True, timeout=300).stdout
        found = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
        assert (found["collisions"], found["overflow"]) == ([], 0)
        assert {row["model"] for row in record["rows"] if row["rival"]} <= set(found["tags"])

        last, first, energy = found["views"]
        assert [view["frame"] for view in found["views"]] == [["frame 3"], ["frame 1"], ["frame 1"]]
        truths = [img["src"] for img in page.all("img") if img["alt"] == "Truth"]
        assert [view["pictures"]["Truth"] for view in found["views"]] == [truths[2], truths[0], truths[9]]
        changed = [title for title, picture in energy["pictures"].items() if picture != first["pictures"][title]]
        assert len(changed) == 5 and changed[:2] == ["Truth", "Prediction"] and changed[2].startswith("euler-")
        assert {"pooled error, % against frame", "MFLOP a sample against frame"} <= set(last["charts"])
        assert any(chart.startswith("drift of") for chart in energy["charts"])
