"""The documentation lists the operators that the importers have."""

from tests.formats.onnx import suite
from tests.operators_page import PAGE, regenerated
from tests.releases import needs


def test_the_page_is_current():
    needs(onnx=suite.LISTED_RELEASE)
    assert PAGE.read_text() == regenerated(), "run: python -m tests.operators_page"
