from tests.support.engine_client import connected_client as fleet_of
from tests.support.engine_client import generate

__all__ = ["fleet_of", "generate"]
