from graphlib import TopologicalSorter

import grimp


def test_no_module_imports_itself_through_others():
    """Imports inside functions and for type checking count too. A failure lists the circle."""
    graph = grimp.build_graph("swift_megatron", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["swift_megatron.api"]
    TopologicalSorter(imports).prepare()
