from tests.distributed.conftest import preloaded  # noqa: F401
