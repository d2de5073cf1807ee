"""No module of the package imports itself through others, not even for type checking."""

from graphlib import CycleError, TopologicalSorter

import grimp
import pytest


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("rankwatch", exclude_type_checking_imports=False, cache_dir=None)


def test_there_is_no_import_cycle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        pytest.fail("import cycle: " + " -> ".join(reversed(error.args[1])))


def test_only_the_api_imports_the_probe_class(graph):
    assert graph.find_modules_that_directly_import("rankwatch.probe.probe") == {"rankwatch.api"}
