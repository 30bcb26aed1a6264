"""Serve a model from one H100, decoding with one persistent CUDA megakernel."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mk_runtime.engine import Engine
    from mk_runtime.runtime import Runtime

__all__ = ["Engine", "Runtime"]


def __getattr__(name: str) -> Any:
    """Both import SGLang, which takes many seconds."""
    if name in __all__:
        from mk_frontend.sglang_compat.cache_folders import check_cache_folders
        from mk_frontend.sglang_compat.table import check_sglang

        check_sglang()  # Either fault would end the import with a traceback.
        check_cache_folders()
        return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
