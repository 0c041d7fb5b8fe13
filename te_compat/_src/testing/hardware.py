"""The release, cuDNN and GPU whose behaviour is modelled."""

from dataclasses import dataclass

from packaging.version import Version


@dataclass
class Machine:
    """What the modelled library reports. Tests may change it; JAX's caches must then be cleared."""

    release: Version | None = None
    cudnn: tuple[int, ...] = (9, 26, 0)
    compute_capability: int = 90
    is_rocm: bool = False

    def become_gfx942(self) -> None:
        """AMD's Python reports this cuDNN, so that no test of the version stands in its way."""
        self.cudnn, self.compute_capability, self.is_rocm = (99, 0, 0), 94, True

    def since(self, release: str) -> bool:
        """Whether the modelled release is this one or a later one."""
        assert self.release is not None, "loader.install sets the release"
        return self.release >= Version(release)

    def __str__(self) -> str:
        if self.is_rocm:
            return f"modelled TransformerEngine {self.release}, gfx942"
        cudnn = ".".join(map(str, self.cudnn))
        return (
            f"modelled TransformerEngine {self.release}, cuDNN {cudnn}, sm{self.compute_capability}"
        )
