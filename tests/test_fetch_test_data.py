import sys
import tarfile

import pytest

from scripts import fetch_test_data as script


def test_every_listed_file_has_one_source(tmp_path):
    counts = [sum(map(len, script.missing_files(tmp_path, part).values())) for part in script.SOURCES]
    assert (min(counts) > 0, sum(counts)) == (True, len(script.MANIFEST.read_text().splitlines()))


def test_files_are_found_by_their_content_and_a_gap_is_an_error(data, tmp_path, monkeypatch):
    sources = {part: script.SOURCES[part] for part in ("formats/pngsuite", "weights/carn_m.pth")}
    monkeypatch.setattr(script, "SOURCES", sources)
    monkeypatch.setattr(script, "ARCHIVE", (tmp_path / "all.tar.gz").as_uri())
    monkeypatch.setattr(sys, "argv", ["fetch", str(tmp_path / "out")])

    def serve(*parts):
        with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
            for index, part in enumerate(parts):
                archive.add(data / part, f"repository/elsewhere-{index}")

    serve("formats/pngsuite")
    with pytest.raises(SystemExit, match=r"cannot fetch weights/carn_m.pth .* lacks 1 of the files"):
        script.main()
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["formats"]
    serve("weights/carn_m.pth")
    script.main()
    assert (tmp_path / "out/complete").exists()
    for name in ("weights/carn_m.pth", "formats/pngsuite/basn0g01.png"):
        assert (tmp_path / "out" / name).read_bytes() == (data / name).read_bytes()
