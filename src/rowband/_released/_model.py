from rowband._api import *  # noqa: F403
from rowband._graph.bodies import Port  # noqa: F401
