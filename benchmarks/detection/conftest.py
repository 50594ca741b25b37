from tests.conftest import trained_model  # noqa: F401
from tests.evaluation.conftest import captures  # noqa: F401
