"""The import rules in pyproject.toml order the folders. This covers each module within them."""

from graphlib import TopologicalSorter

import grimp


def test_no_imports_run_in_a_circle():
    """grimp counts lazy and TYPE_CHECKING imports too."""
    graph = grimp.build_graph("logmem", "logmem_projections", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports) > 100
