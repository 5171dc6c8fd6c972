"""Who runs each primitive. See docs/backends.md."""

from ffbjax.backends.base import Factor as Factor
from ffbjax.backends.base import Transform as Transform
from ffbjax.backends.choice import BACKENDS, BackendName
from ffbjax.backends.choice import check_name as check_name
from ffbjax.backends.choice import pick as pick
from ffbjax.backends.library import UnavailableError

__all__ = ["BACKENDS", "BackendName", "UnavailableError"]
