from rowband._api import *  # noqa: F403
