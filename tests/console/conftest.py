from tests.service.conftest import model, service

__all__ = ["model", "service"]
