import json
import os
import signal
import subprocess
import sys
import time

import pytest

import attnlayers as al
from attnlayers.imaging.upscaling.runner import Upscaler
from attnlayers.storage import scratch

from ..helpers import noise, read, run, small, write


def tree(folder):
    return sorted(
        p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file() and "finished" not in p.name
    )


@pytest.fixture
def photos(tmp_path):
    write(tmp_path / "photos/a.JPG", noise(4, 5))
    write(tmp_path / "photos/2024/夏 [1]/b.c.webp", noise(6, 5))
    return tmp_path / "photos"


def test_the_tree_is_mirrored_and_bad_files_are_listed_at_the_end(upscale, photos, tmp_path):
    (photos / "0 [red]\x1b[2J.png").write_text("not an image")
    (photos / "notes.txt").write_text("notes")
    result = upscale(photos, tmp_path / "out")
    assert tree(tmp_path / "out") == ["2024/夏 [1]/b.c.png", "a.png"]
    *_, left_out, summary, failure = result.err.splitlines()
    assert (result.code, "notes.txt" in left_out, "2 written, 0 skipped as finished, 1 failed" in summary) == (
        1,
        True,
        True,
    )
    assert r"0 [red]\x1b[2J.png: cannot read" in failure


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8(upscale, tmp_path):
    name = os.fsdecode(b"caf\xe9/caf\xe9.png")
    write(tmp_path / "in" / name, noise(4, 4))
    assert upscale(tmp_path / "in", tmp_path / "out").code == 0
    assert tree(tmp_path / "out") == [name]


def test_a_rerun_skips_what_is_finished_and_does_the_rest(upscale, photos, tmp_path):
    upscale(photos, tmp_path / "out")
    written = (tmp_path / "out/a.png").stat().st_mtime_ns
    write(photos / "new.png", noise(4, 4))
    (tmp_path / "out/2024/夏 [1]/b.c.png").unlink()
    result = upscale(photos, tmp_path / "out")
    assert (result.code, "2 written, 1 skipped as finished" in result.err) == (0, True)
    assert (tmp_path / "out/a.png").stat().st_mtime_ns == written


@pytest.mark.parametrize("change", ["model", "scale", "input", "output"])
def test_old_results_are_never_passed_off_as_new(upscale, photos, tmp_path, change):
    upscale(photos, tmp_path / "out")
    al.save_pretrained(small("mlaan-x2", depth=1), tmp_path / "other")
    options = {"model": ["--model", tmp_path / "other"], "scale": ["--scale", 3]}.get(change, [])
    if not options:
        write(photos / "a.JPG" if change == "input" else tmp_path / "out/a.png", noise(7, 7))
    old = (tmp_path / "out/a.png").read_bytes()
    result = upscale(photos, tmp_path / "out", *options)
    assert (result.code, "a.png: exists and was not made from this input" in result.err) == (1, True)
    assert (tmp_path / "out/a.png").read_bytes() == old
    assert upscale(photos, tmp_path / "out", *options, "--overwrite").code == 0
    assert (tmp_path / "out/a.png").read_bytes() != old


def test_nor_is_an_old_comparison(upscale, photos, tmp_path):
    upscale(photos, tmp_path / "out", "--compare")
    upscale(photos, tmp_path / "out", "--scale", 3, "--overwrite")
    assert "a.png.compare.png: exists" in upscale(photos, tmp_path / "out", "--scale", 3, "--compare").err


def test_a_subfolder_that_cannot_be_listed_does_not_stop_the_rest(upscale, photos, tmp_path, monkeypatch):
    iterdir = type(photos).iterdir

    def guarded(folder):
        if folder.name == "2024":
            raise PermissionError(13, "Permission denied", str(folder))
        return iterdir(folder)

    monkeypatch.setattr(type(photos), "iterdir", guarded)
    result = upscale(photos, tmp_path / "out")
    assert (result.code, "Permission denied" in result.err, tree(tmp_path / "out")) == (1, True, ["a.png"])


def test_outputs_never_collide(upscale, tmp_path):
    names = ["a.jpg", "a.png", "a.jpg.webp", "a.png.png.compare.tif"]
    for height, name in enumerate(names, 1):
        write(tmp_path / "in" / name, noise(height, 4))
    assert upscale(tmp_path / "in", tmp_path / "out", "--compare").code == 0
    outputs = tree(tmp_path / "out")
    assert len(outputs) == 8
    assert [len(read(tmp_path / "out" / name)) for name in ("a.jpg.png", "a.png.png")] == [2, 4]


def test_results_inside_the_input_are_not_fed_back_in(upscale, photos):
    for name in ("big", "big", "bigger"):
        assert upscale(photos, photos / name).code == 0
    assert tree(photos / "big") == tree(photos / "bigger") == ["2024/夏 [1]/b.c.png", "a.png"]


def test_inputs_are_never_overwritten(upscale, tmp_path):
    for name in ("in/a.png", "in/in/a.png"):  # the second one's mirror is the first
        write(tmp_path / name, noise(4, 4))
    assert "must not be the input folder" in upscale(tmp_path / "in", tmp_path / "in", "--overwrite").err
    assert "never overwritten" in upscale(tmp_path / "in", tmp_path, "--overwrite").err
    assert len(read(tmp_path / "in/a.png")) == 4


def test_linked_folders_are_followed_but_not_in_circles(upscale, photos, tmp_path):
    write(tmp_path / "elsewhere/c.png", noise(4, 4))
    (photos / "linked").symlink_to(tmp_path / "elsewhere")
    (photos / "2024/up").symlink_to(photos)
    assert upscale(photos, tmp_path / "out").code == 0
    assert tree(tmp_path / "out") == ["2024/夏 [1]/b.c.png", "a.png", "linked/c.png"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_leaves_nothing_partial(tmp_path, stop):
    write(tmp_path / "in/a.png", noise(900, 900))
    command = [sys.executable, "-m", "attnlayers", "upscale", tmp_path / "in", "-o", tmp_path / "out", "--tile", "64"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not any(p.stat().st_size for p in tmp_path.glob("out/.*")):
            time.sleep(0.02)
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, tree(tmp_path / "out")) == (128 + stop, [])


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ([], [4, 4]),
        (["--scale", 2], [2, 2]),
        (["--scale", 2.1], [4, 4]),
        (["--scale", 8], [4, 4]),
        (["--width", 12], [4, 2]),
    ],
)
def test_the_default_is_the_smaller_real_model_that_is_enough_whatever_the_format(tmp_path, options, scales):
    write(tmp_path / "in/a.png", noise(6, 5))
    write(tmp_path / "in/b.jpg", noise(6, 6))
    files = json.loads(run("upscale", tmp_path / "in", "-o", tmp_path / "out", "--json", *options).out)["files"]
    assert [each["model"] for each in files] == [f"mlaan-x{scale}-real" for scale in scales]
    assert "2 skipped" in run("upscale", tmp_path / "in", "-o", tmp_path / "out", *options).err


def test_several_inputs_go_into_a_folder_and_scripts_can_read_the_outcome(near_bicubic, photos, tmp_path):
    sources = [write(tmp_path / name, noise(4, 6)) for name in ("x/a.png", "y/a.png")]
    arguments = ["upscale", *sources, photos, "-o", tmp_path / "out", "--model", near_bicubic, "--quiet"]
    assert run(*arguments) == (0, "", "")
    assert tree(tmp_path / "out") == ["a.png-2.png", "a.png.png", "photos/2024/夏 [1]/b.c.png", "photos/a.png"]
    (photos / "bad.png").write_text("not an image")
    result = run(*arguments, "--json")
    files = json.loads(result.out)["files"]
    assert (result.code, [each["status"] for each in files]) == (1, ["skipped"] * 4 + ["failed"])
    assert (files[0]["width"], files[0]["height"], "cannot read" in files[-1]["error"]) == (12, 8, True)
    assert "must be a folder" in run("upscale", *sources, "-o", tmp_path / "one.png").err


def test_a_file_that_appears_during_the_run_is_kept(upscale, photos, tmp_path, monkeypatch):
    enlarge = Upscaler.run

    def interfering(self, *arguments):
        (tmp_path / "out/a.png").write_text("someone else's")
        return enlarge(self, *arguments)

    monkeypatch.setattr(Upscaler, "run", interfering)
    result = upscale(photos, tmp_path / "out")
    assert (result.code, "a.png: appeared during this run" in result.err) == (1, True)
    assert ((tmp_path / "out/a.png").read_text(), len(tree(tmp_path / "out"))) == ("someone else's", 2)


def test_what_a_killed_run_left_is_removed_and_a_living_runs_is_not(upscale, photos, tmp_path):
    killed = "from attnlayers.storage import *\nwith scratch(Path(os.sys.argv[1])) as path: path.touch(); os._exit(9)"
    subprocess.run([sys.executable, "-c", killed, tmp_path / "out/a.png"])
    assert len(list(tmp_path.glob("out/.*.partial"))) == 1
    with scratch(tmp_path / "out/b.png") as living:
        living.touch()
        upscale(photos, tmp_path / "out")
        assert list(tmp_path.glob("out/.*.partial")) == [living]
