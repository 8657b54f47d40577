from nnservice.model import Op
from nnservice.ops import DECLARATIONS
from tools import document_operations


def test_every_operation_is_declared():
    assert sorted(DECLARATIONS) == list(Op) == list(range(106))


def test_the_documented_table_is_current():
    assert document_operations.PAGE.read_text() == document_operations.page(), "run tools/document_operations.py"
