"""The description of a node that is stored with test results."""

import os
import platform
from dataclasses import KW_ONLY, dataclass, field

from ebtf.host import limits
from ebtf.host.gpus import Gpu, get_visible_gpus
from ebtf.util.serialization import json_keys


@json_keys(
    name="name",
    arch="arch",
    microarchitecture="microarchitecture",
    features="features",
    gpus="gpus",
    is_root_user="root",
    core_count="cores",
)
@dataclass
class Node:
    """A machine, with the resources that the job may use on it."""

    name: str
    arch: str  # as `uname -m` prints it
    _: KW_ONLY
    microarchitecture: str = ""  # as archspec names it
    features: list[str] = field(default_factory=list)  # CPU features, as archspec names them
    gpus: list[Gpu] = field(default_factory=list)
    is_root_user: bool = False
    core_count: int = 0  # 0 if unknown

    @classmethod
    def detect(cls) -> Node:
        """Return the description of the current node."""
        import archspec.cpu  # slow to import, and most commands read a stored description

        cpu = archspec.cpu.host()
        return cls(
            name=platform.node(),
            arch=platform.machine(),
            microarchitecture=cpu.name,
            features=sorted(cpu.features),
            gpus=get_visible_gpus(),
            is_root_user=os.geteuid() == 0,
            core_count=limits.get_core_count(),
        )
