"""What a diagnosis is made from, and what it says."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from te_compat._src.doctor import libraries
from te_compat._src.doctor.inventory import META, Inventory

NVIDIA_CORE = rf"{META}-cu\d+"
AMD_CORE = rf"{META}-rocm\d*"
PARTS = rf"{META}(-jax|-cu\d+|-rocm\d*|-rocm-jax)?"
"""The distributions that TransformerEngine's JAX side can be made of."""


class Diagnosis(NamedTuple):
    id: str
    cause: str
    fix: str
    """Steps for the shell, one on a line, or sentences where no command can do it."""


@dataclass(frozen=True)
class Symptom:
    inventory: Inventory
    step: str = ""
    text: str = ""
    """The traceback, or what a process that crashed had written."""
    loaded: tuple[str, ...] = ()
    """The paths of the GPU libraries that were loaded."""
    is_amd_build: bool = False

    @property
    def is_rocm(self) -> bool:
        """Whether this is an AMD user, even one who has installed NVIDIA's build."""
        inventory = self.inventory
        has_rocm_alone = inventory.in_system("libamdhip64.so*") and not inventory.has_driver
        is_for_amd = (
            inventory.named(r"jax-rocm.*-plugin") or has_rocm_alone
        ) and not self.jax_cudas
        needs_hip = re.search(r"lib(amdhip64|hipblaslt|hiprtc|rocblas|roctx64)\.so", self.text)
        return self.is_amd_build or bool(is_for_amd or needs_hip)

    @property
    def lacks_driver(self) -> bool:
        """Whether the machine has neither NVIDIA's driver nor ROCm."""
        return not (self.inventory.has_driver or self.is_rocm)

    @property
    def parts(self) -> dict[str, str]:
        return self.inventory.named(PARTS)

    @property
    def version(self) -> Version | None:
        try:
            return Version(self.parts.get(META) or next(iter(self.parts.values()), ""))
        except InvalidVersion:
            return None

    def is_before(self, release: str) -> bool:
        return self.version is not None and self.version.release < Version(release).release

    @property
    def is_source_build(self) -> bool:
        """Whether ``transformer-engine`` holds its own libraries, which a published one does not.

        The builds in NVIDIA's containers and in conda's packages count as source builds.
        """
        inventory = self.inventory
        if META not in self.parts:  # Perhaps a checkout that was never installed.
            return not self.parts and inventory.folder is not None
        record = inventory.record(META)
        if record.is_editable or record.is_pure_python is not None:
            return record.is_editable or not record.is_pure_python
        # Without the file WHEEL, as after `setup.py install`, only these signs are left.
        has_core_wheel = bool(inventory.named(f"{NVIDIA_CORE}|{AMD_CORE}"))
        is_unpublished = self.version and (self.version.local or self.version.is_devrelease)
        if is_unpublished and not (self.is_amd_build and has_core_wheel):
            return True
        return len(inventory.cores) > has_core_wheel

    @property
    def jax_cudas(self) -> list[int]:
        """The CUDA majors for which JAX has a plugin."""
        return _numbers(self.inventory.named(r"jax-cuda\d+-plugin"))

    @property
    def installed_cudas(self) -> list[int]:
        """The CUDA majors of this environment: JAX's, else pip's, else the system's."""
        from_pip = self.inventory.named(r"nvidia-(cublas|cuda-runtime)(-cu\d+)?").values()
        in_system = (file.name for file in self.inventory.in_system("libcublas.so.*"))
        return (
            self.jax_cudas
            or sorted(set(_numbers(from_pip)))
            or sorted(set(filter(None, map(libraries.major_of, in_system))))
        )

    @property
    def cuda(self) -> int:
        """The CUDA major that the core library needs. Its own links say so better than its name."""
        named_in_error = re.findall(r"(lib\w+\.so\.\d+): cannot open", self.text)
        for file in [*self.inventory.linked, *named_in_error]:
            owner = libraries.owner_of_file(file)
            if owner and owner.numbered_as_cuda and (major := libraries.major_of(file)):
                return major
        by_name = [] if self.is_source_build else _numbers(self.inventory.named(NVIDIA_CORE))
        return by_name[0] if len(by_name) == 1 else self.cuda_to_install

    @property
    def cuda_to_install(self) -> int:
        """The CUDA major that fits this environment. Before 2.9, only 12 was published."""
        if self.is_before("2.9") and not self.is_source_build:
            return 12
        by_name = _numbers(self.inventory.named(NVIDIA_CORE))
        fitting = [major for major in self.installed_cudas if major >= 12]
        kept = (major for major in by_name if major in fitting or not fitting)
        return next(kept, max(fitting, default=12))


def listed(distributions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in distributions.items())


def _numbers(names: Iterable[str]) -> list[int]:
    """The first number in each name."""
    return [int(match[0]) for name in names if (match := re.search(r"\d+", name))]
