from tests.learning.conftest import quick, state, trainer, write_model
from tests.service.conftest import model, service

__all__ = ["model", "quick", "service", "state", "trainer", "write_model"]
