"""The public layers and models, and the graphs that users build of them."""

import sys


def __getattr__(name: str) -> object:
    """Pickles of earlier releases may name a public class as this module's."""
    if not name[0].isupper():
        raise AttributeError(name)
    return getattr(sys.modules["rowband"], name)
