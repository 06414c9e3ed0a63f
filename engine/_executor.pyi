from collections.abc import Callable, Iterable
from typing import Any

from numpy.typing import NDArray

from rowband.engine._program import Program

class Run:
    def __init__(
        self, program: Program, on_pause: Callable[[int], None] | None = None, file: int = -1
    ) -> None: ...
    def bind(
        self,
        slot: int,
        array: NDArray[Any],
        writable: bool,
        image: int = 0,
        top: int = 0,
        left: int = 0,
    ) -> None: ...
    def unbind(self, slot: int) -> None: ...
    def begin_stage(self, number: int, first_image: int) -> None: ...
    def compute(
        self,
        number: int,
        first_image: int,
        images: int,
        top: int,
        bottom: int,
        left: int,
        right: int,
    ) -> None: ...

def run_whole(
    program: Program,
    inputs: Iterable[NDArray[Any]],
    outputs: Iterable[NDArray[Any]],
    on_pause: Callable[[int], None] | None = None,
    file: int = -1,
) -> None: ...
def assume_leads(values: Any) -> None: ...
def precision_variable() -> bytes: ...
def exact_key(arguments: tuple[Any, ...]) -> Any: ...
