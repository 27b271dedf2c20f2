"""The import rules in pyproject.toml order the folders. This covers each module within them."""

import subprocess
import sys
from graphlib import TopologicalSorter

import grimp
import pytest

import logmem
from logmem.transfer import import_file


def test_no_imports_run_in_a_circle():
    """grimp counts lazy and TYPE_CHECKING imports too."""
    graph = grimp.build_graph("logmem", "logmem_projections", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["-c", "import logmem"], "click numpy aiokafka logmem.agents logmem.admin"),
        (["-c", "import logmem"], "logmem.engine.engine logmem.logs.base"),
        (["-m", "logmem", "count", "--help"], "numpy aiokafka logmem.agents logmem.server"),
        (["-c", "import logmem.search.searcher"], "rapidfuzz stop_words dateparser"),
    ],
)
def test_what_is_not_used_is_not_imported(words, unwanted):
    ran = subprocess.run([sys.executable, "-X", "importtime", *words], capture_output=True)
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.decode().splitlines()}
    assert "logmem" in imported
    assert not imported & {*unwanted.split()}


async def test_a_missing_extra_is_named_before_anything_is_written(tmp_path, monkeypatch):
    (notes := tmp_path / "notes").mkdir()
    (notes / "tea.md").write_text("# Tea")
    for module in ("stop_words", "markdown_it"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"logmem\[languages\]"):
        logmem.open(tmp_path / "store", languages=["de"])
    async with logmem.open(languages=["en"]) as mem:
        with pytest.raises(ImportError, match=r"logmem\[markdown\]"):
            await import_file(mem, notes)
        assert await mem.recall("tea yesterday") == []
