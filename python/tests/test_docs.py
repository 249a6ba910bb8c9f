"""The manual's commands. Fenced blocks run, in order, in an empty folder. Indented ones need a GPU, a user's file or a
long time, so only their flags are checked."""

import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from harness import BINARY, ROOT, Atca

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def runnable(page):
    return [(language, code) for language, code in FENCE.findall(page.read_text()) if language in ("sh", "python")]


def follow(page, monkeypatch, folder):
    """Returns what each block of shell commands printed."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", os.pathsep.join([str(BINARY.parent), str(Path(sys.executable).parent), os.defpath]))
    names, printed = {}, []
    for language, code in runnable(page):
        if language == "python":
            exec(code, names)
        else:
            done = subprocess.run(["bash", "-euc", code], capture_output=True, text=True)
            assert done.returncode == 0, code + done.stderr
            printed.append(done.stdout)
    return printed


@pytest.mark.parametrize(
    "page", [page for page in PAGES if runnable(page) and page.stem != "tutorial"], ids=lambda page: page.stem
)
@pytest.mark.full
def test_a_pages_commands_run(page, monkeypatch, tmp_path):
    follow(page, monkeypatch, tmp_path)


@pytest.mark.full
def test_the_tutorial_answers_its_question_and_improves_a_base(monkeypatch, tmp_path):
    (tmp_path / "python").symlink_to(ROOT / "python")
    monkeypatch.syspath_prepend(tmp_path)
    one_frame, rollouts = follow(ROOT / "docs/tutorial.md", monkeypatch, tmp_path)[1].split("\nmine, ")
    for text, start in [(one_frame, "At batch"), (rollouts, "Over these rollouts")]:
        # A busy machine may withhold the speed-up, but the errors must match either way.
        assert re.match(rf"{start}.* theirs.* [Nn]o more pooled error", text.splitlines()[-1])

    flags = ["--data=test.h5", "--uniform=0", "--budget=1", "--policy=learned,random"]
    base, learned, by_chance = (
        row["error"] for row in Atca(tmp_path).json("eval", "adaptive.safetensors", *flags)["rows"]
    )
    assert learned < 0.8 * base and learned < by_chance


@pytest.mark.full
def test_the_darcy_example_runs_on_the_public_files(atca, public_data):
    command = [sys.executable, ROOT / "python/examples/darcy.py", public_data, "--steps=4"]
    assert "adaptive b=1" in subprocess.check_output(command, cwd=atca.folder, text=True)


@cache
def flags_of(subcommand):
    return set(re.findall(r"--[\w-]+", subprocess.check_output([BINARY, subcommand, "--help"], text=True)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_names_only_flags_that_exist_and_its_links_lead_somewhere(page):
    text = page.read_text()
    for subcommand, words in re.findall(
        r"(?:^    |`| )atca ([a-z]+)((?: [^`\n#]*)?(?:\n {8,}\[.*)?)(?=[`\n#])", text, re.M
    ):
        if "--" in words:
            assert set(re.findall(r"--[\w-]+", words)) <= flags_of(subcommand), words
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", FENCE.sub("", text)):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
