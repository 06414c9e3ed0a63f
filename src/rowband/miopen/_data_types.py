"""A call's block does not show its data type, but the calls that set its descriptors do."""

from rowband.miopen._problem import DATA_TYPES
from rowband.miopen._records import Block

_REMEMBERED = 4096
_NAMES = {str(kind.code): name for name, kind in DATA_TYPES.items()}


class DataTypes:
    """The types of the latest descriptors, by their lengths: the log gives them no identity."""

    def __init__(self) -> None:
        self._by_key: dict[str, str | None] = {}
        self._seen: set[str | None] = set()

    def learn(self, block: Block) -> None:
        arguments = block.arguments
        if not block.function.startswith("miopenSet") or "dataType" not in arguments:
            return
        lists = [arguments[name] for name in ("dim.values", "lens.values") if name in arguments]
        if lists:
            key = lists[0][:200].strip("{} ").replace(",", " ").split()
        elif "hsize" in arguments:
            key = ["rnn", *(arguments.get(name, "") for name in ("hsize", "nlayers", "rnnMode"))]
        else:
            key = [arguments.get(name, "") for name in "nchw"]
        dtype, text = _NAMES.get(arguments["dataType"]), " ".join(key)[:200]
        self._seen.add(dtype)
        self._by_key.pop(text, None)
        self._by_key[text] = dtype
        if len(self._by_key) > _REMEMBERED:
            del self._by_key[next(iter(self._by_key))]

    def find(self, *keys: tuple[object, ...]) -> tuple[str | None, tuple[str, ...]]:
        """The type of the first key that was set, and a remark if it is less certain than that."""
        for key in keys:
            if (text := " ".join(map(str, key))) in self._by_key:
                return self._by_key[text], ()
        if len(self._seen) == 1 and (dtype := next(iter(self._seen))):
            return dtype, (f"{dtype} is inferred: every descriptor set before has that type",)
        return None, ()
