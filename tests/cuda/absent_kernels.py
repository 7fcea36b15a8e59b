"""Makes Transformer Engine and Apex importable, as in NVIDIA's containers, with kernels that fail as on a CPU.

Run as a script, it trains each configuration that it is given as JSON.
"""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType

_PACKAGES = ("transformer_engine", "transformer_engine_torch", "apex", "amp_C", "fused_weight_gradient_mlp_cuda")
_HOUSEKEEPING = ("ep_finalize", "FP8GlobalStateManager.reset")
_imports_are_done = False


class _CudaOnly(type):
    """Anything in those packages: a class to inherit from, an enum or a function."""

    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _CudaOnly(f"{cls.__name__}.{name}", (), {})

    def __gt__(cls, other):
        return False

    def __call__(cls, *arguments, **options):
        if _imports_are_done and not cls.__name__.endswith(_HOUSEKEEPING):
            raise RuntimeError(f"{cls.__name__} needs CUDA.")
        return cls


class _Module(ModuleType):
    __version__ = "2.21.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _CudaOnly(f"{self.__name__}.{name}", (), {}))


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, module):
        pass


if __name__ == "__main__":
    sys.meta_path.insert(0, _Finder())
    from megatron.core import optimizer
    from megatron.core.extensions.transformer_engine import HAVE_TE
    from megatron.core.models.gpt import gpt_layer_specs  # noqa: F401

    from swift_megatron import TrainConfig, train

    assert HAVE_TE and not optimizer.USING_PYTORCH_OPTIMIZER
    _imports_are_done = True
    for flags in sys.argv[1:]:
        train(TrainConfig.model_validate_json(flags))
