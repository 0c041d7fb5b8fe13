"""What is installed, as far as files and metadata show it. Nothing is imported."""

import contextlib
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from te_compat._src.te.detect import distributions_like, package_folder

META = "transformer-engine"
_RELEVANT = re.compile(
    r"transformer-engine.*|jax|jaxlib|jax-(cuda|rocm).*-plugin|flax"
    r"|nvidia-(cudnn|cublas|cuda-runtime|cuda-nvrtc|nccl)(-cu\d+)?"
)


@dataclass(frozen=True)
class Inventory:
    distributions: dict[str, str]
    folder: Path | None
    """That of the package ``transformer_engine``."""
    driver: str | None
    cuda_headers: str | None
    """Where pip has put them."""

    def named(self, pattern: str) -> dict[str, str]:
        return {k: v for k, v in self.distributions.items() if re.fullmatch(pattern, k)}

    def has_library(self, prefix: str) -> bool:
        """Whether a shared library lies where a wheel or a source build puts it."""
        places = (self.folder, self.folder / "wheel_lib", self.folder.parent) if self.folder else ()
        return any(any(place.glob(f"{prefix}*.so")) for place in places)


def take() -> Inventory:
    distributions = {k: version for k, version in distributions_like(_RELEVANT).items() if version}
    driver = headers = None
    with contextlib.suppress(ImportError, ValueError):
        nvidia = importlib.util.find_spec("nvidia")
        roots = map(Path, (nvidia and nvidia.submodule_search_locations) or ())
        found_headers = sorted(x for root in roots for x in root.glob("*/include/cuda_runtime.h"))
        headers = str(found_headers[-1].parent) if found_headers else None
    with contextlib.suppress(OSError):
        found = re.search(r"\d{3,}(\.\d+)+", Path("/proc/driver/nvidia/version").read_text())
        driver = found[0] if found else None
    return Inventory(distributions, package_folder(), driver, headers)
