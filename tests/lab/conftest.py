from tests.lab.vm.progress import pytest_collection_modifyitems, pytest_runtest_protocol

__all__ = ["pytest_collection_modifyitems", "pytest_runtest_protocol"]


def pytest_itemcollected(item):
    """A class names its large inherited tests, which a decorator would mark for every subclass."""
    if item.originalname in getattr(item.cls, "large", ()):
        item.add_marker("large")
