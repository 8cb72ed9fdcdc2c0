import pytest

import attnlayers as al
from attnlayers.ops.backends.native import library

from ..helpers import run
from ..native.libraries import needs_kernels


@needs_kernels
def test_the_version_and_the_instruction_set():
    title = library.active.instruction_set.title
    assert run("--version") == (0, f"attnlayers {al.__version__} (CPU backend: native, {title})\n", "")
    rows = [" ".join(line.split()) for line in run("info").out.splitlines()]
    assert rows[0] == run("--version").out.strip()
    for each in library.INSTRUCTION_SETS.values():
        assert any(row.startswith(f"{each.title} {'in use' if each.title == title else 'not used: '}") for row in rows)


@needs_kernels
@pytest.mark.parametrize("command", ["--version", "info"])
def test_without_a_compiler_it_says_so(command, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "files", lambda package: tmp_path)
    for name, value in zip(("active", "passed_over"), library._load_best(), strict=True):
        monkeypatch.setattr(library, name, value)
    result = run(command)
    assert result.code == 0
    assert "CPU backend: sdpa" in result.out
    assert "its kernels were not built; reinstall attnlayers with g++ or clang++ present" in result.out
