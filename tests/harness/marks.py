import pytest


def slow_except(cases, *quick):
    """The cases of a test with one parameter, of which `make test` runs only `quick`."""
    assert set(quick) <= set(cases)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]
