"""The documentation lists the operators that the importers have."""

from tests.operators_page import PAGE, regenerated


def test_the_page_is_current():
    assert PAGE.read_text() == regenerated(), "run: python -m tests.operators_page"
