"""The packages that the easyconfig and the wheel's metadata require, and the installed ones."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ebtf.core.results import BuildInfo
from ebtf.verify.usage.packages import Distribution, find_distributions, is_importable_from

TENSORFLOW_PACKAGES = ("tensorflow", "tensorflow_core")  # 1.15 to 2.1 have both
# TensorFlow loads this package's library itself, so importing the package fails to register it a second time.
GCS_PLUGIN_PACKAGE = "tensorflow_io_gcs_filesystem"
_TENSORFLOW_DISTRIBUTION = re.compile(r"(intel-)?(tensorflow|tf-nightly)(-(cpu|cpu-aws|gpu|rocm|aarch64))?")


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """The Python environment of a TensorFlow installation."""

    build: BuildInfo
    env: Mapping[str, str]
    search_path: list[Path]  # resolved, and without the standard library
    user_directories: list[Path]  # the site-packages directories of the user and of a virtual environment
    is_virtual_environment: bool
    legacy_keras_setting: str  # the value of TF_USE_LEGACY_KERAS in the interpreter
    markers: dict[str, str]  # the interpreter's values for environment markers

    @cached_property
    def location(self) -> Path:
        """The resolved directory that contains the `tensorflow` package."""
        return Path(self.build.location).resolve()

    @cached_property
    def distributions(self) -> list[Distribution]:
        """All installed distributions, in the order of the search path."""
        return find_distributions(self.search_path)

    @cached_property
    def tensorflow(self) -> Distribution | None:
        """TensorFlow's distribution, or None if it was installed without metadata."""
        variants = [item for item in self.distributions if _TENSORFLOW_DISTRIBUTION.fullmatch(item.name)]
        candidates = [item for item in variants if item.location == self.location]
        # On some platforms `tensorflow` only requires another distribution, which has the files.
        return max(candidates or variants, key=lambda item: len(item.files), default=None)

    @cached_property
    def requirements(self) -> list[tuple[str, Requirement]]:
        """Each direct or indirect requirement of TensorFlow and of the extensions, after what declares it."""
        roots = [self.tensorflow, *map(self.get_distribution, self.build.extensions)]
        pending = [(distribution, "") for distribution in roots if distribution]
        visited = set()
        requirements = []
        while pending:
            distribution, extra = pending.pop(0)
            if (distribution.name, extra) in visited:
                continue
            visited.add((distribution.name, extra))
            for requirement in self._iter_requirements(distribution, extra):
                requirements.append((f"{distribution.name} {distribution.version}", requirement))
                if dependency := self.get_distribution(requirement.name):
                    pending += [(dependency, name) for name in ("", *sorted(requirement.extras))]
        return requirements

    @cached_property
    def required_names(self) -> set[str]:
        """The canonical names of the extensions and of `requirements`."""
        names = [*self.build.extensions, *(requirement.name for _, requirement in self.requirements)]
        return set(map(canonicalize_name, names))

    @cached_property
    def required_distributions(self) -> list[Distribution]:
        """TensorFlow's distribution, followed by those of `required_names` that are installed."""
        distributions = [self.tensorflow, *map(self.get_distribution, sorted(self.required_names))]
        return list(dict.fromkeys(filter(None, distributions)))

    def get_distribution(self, name: str) -> Distribution | None:
        """Return the first distribution `name` on the search path. Any variant of TensorFlow is `tensorflow`."""
        name = canonicalize_name(name)
        if _TENSORFLOW_DISTRIBUTION.fullmatch(name):
            return self.tensorflow
        return next((distribution for distribution in self.distributions if distribution.name == name), None)

    def expects_package(self, import_name: str) -> bool:
        """Return whether the package `import_name` is required, belongs to a loaded module, or is installed."""
        root_variable = "EBROOT" + import_name.upper().replace("_", "MIN")
        if canonicalize_name(import_name) in self.required_names or root_variable in self.env:
            return True
        return any(is_importable_from(location, import_name) for location in self.search_path)

    def _iter_requirements(self, distribution: Distribution, extra: str) -> Iterator[Requirement]:
        """Yield the requirements of `distribution` with `extra` whose markers hold for the tested interpreter."""
        for text in distribution.source.requires or []:
            try:
                requirement = Requirement(text)
            except InvalidRequirement:  # old packages have specifiers such as >=1.0.*, so only the name is checked
                name_and_marker = re.sub(r"^([\w.-]+)[^;]*", r"\1", text)
                try:
                    requirement = Requirement(name_and_marker)
                except InvalidRequirement:
                    continue
            if not requirement.marker or requirement.marker.evaluate({**self.markers, "extra": extra}):
                yield requirement
