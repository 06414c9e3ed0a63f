"""The options of a session and of a run. Those that have no meaning here are kept and ignored."""

import enum
from dataclasses import dataclass, field
from typing import Any

from rowband.ort import _errors


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"there is no configuration with the key {key!r}")
    return entries[key]


@dataclass(slots=True, eq=False)
class SessionOptions:
    """`intra_op_num_threads` is the most threads that a run uses; 0 is for all the cores.
    The entry "rowband.memory_limit" is a run's memory_limit, such as "256MiB"."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _sizes: dict[Any, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._sizes[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """The axis stays free."""

    def register_custom_ops_library(self, path: str) -> None:
        """The library is not loaded, and a model that needs its operators is refused by name."""

    def add_provider(self, name: str, options: dict[str, str]) -> None:
        """Everything runs on the CPU."""

    def set_provider_selection_policy(self, policy: Any) -> None:
        """Everything runs on the CPU."""

    def has_providers(self) -> bool:
        return False

    def add_initializer(self, *arguments: Any) -> None:
        """To ignore other weights would give wrong results."""
        raise _errors.NotImplemented("weights cannot be replaced; save them in the model's file")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


@dataclass(slots=True, eq=False)
class RunOptions:
    """Setting `terminate`, from any thread, stops the runs that were given these options."""

    terminate: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)
