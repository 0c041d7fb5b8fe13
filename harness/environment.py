"""What this run of the suite, or of a benchmark, runs on."""

from dataclasses import dataclass

from packaging.version import Version

import te_compat


class NoKernel(Exception):
    """The kernel that the run asked for cannot run here."""


@dataclass
class Environment:
    kernel: str = "none"
    release: Version | None = None
    """The release whose behaviour is expected."""
    version: Version | None = None
    """What the installation calls itself."""
    backend: str | None = None
    cudnn: tuple | None = None
    jax: str = ""
    device: str = ""

    def before(self, release):
        return Version(self.release.base_version) < Version(release)

    @property
    def is_amds_1_11(self):
        """Its kernels take whole rows alone: no padding, packed input, bias or window."""
        return self.backend == "rocm" and self.before("1.12")

    def __str__(self):
        if self.kernel == "none":
            return f"jax {self.jax} without TransformerEngine"
        cudnn = ".".join(map(str, self.cudnn or ["none"]))
        return (
            f"TransformerEngine {self.version} with the {self.kernel} kernel, jax {self.jax}, "
            f"cuDNN {cudnn}, {self.device}"
        )


current = Environment()


def start(kernel, modelled_release=None):
    """Describe the environment, or raise if `kernel` was asked for and cannot run."""
    import jax

    current.kernel, current.jax = kernel, jax.__version__
    current.device = jax.devices()[0].device_kind
    if kernel == "none":
        return
    found = te_compat.detect()
    if found.status != "ok":
        raise NoKernel(f"--kernel={kernel} needs TransformerEngine, but found {found}")
    current.version, current.backend = found.version, found.backend
    current.release = modelled_release or found.version
    if found.backend == "nvidia":
        from te_compat._src.te.bindings import cudnn_version

        current.cudnn = cudnn_version()
    if kernel == "real":
        _require_packed_kernel()


def _require_packed_kernel():
    """TransformerEngine is asked, rather than a compute capability, so AMD's GPUs qualify too."""
    import jax
    import jax.numpy as jnp

    if jax.default_backend() != "gpu":
        raise NoKernel(
            f"the real kernel needs a GPU, but JAX runs on {jax.default_backend()}. "
            "Pass --kernel=modelled or --kernel=none for the tests that need none."
        )
    x = jax.ShapeDtypeStruct((2, 128, 2, 64), jnp.bfloat16)
    try:
        jax.eval_shape(lambda x: te_compat.fused_attention(x, x, x, [[1] * 128] * 2), x)
    except te_compat.UnsupportedError as error:
        raise NoKernel(f"this GPU has no kernel for packed attention. {error}") from error
