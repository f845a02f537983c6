import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    config.addinivalue_line(
        "markers", "alone: a busy neighbour would slow it, or run out its time limit"
    )


def pytest_collection_modifyitems(items):
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if not marked:
        return
    import torch  # Here, because it takes seconds and many tests do without it.

    for item in marked:
        item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
