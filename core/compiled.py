"""Keeps machine code on disk, in place of numba's own cache.

That one watches only a kernel's own file, though the code holds callees and constants from others. It also mixes
code with and without bounds checks, and fails where it cannot write.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import logging
import os
import pickle
import shutil
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

KEPT = 2  # versions of each module's code, so that an old and a new install can share a folder

log = logging.getLogger(__name__)


class CodeCache(NullCache):  # type: ignore[misc]
    """For one kernel. Each signature is a file, `MODULE/DIGEST/FUNCTION-KEY.nbc`, which is never changed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = function.__name__
        self._folders = [root / function.__module__ / _version(function.__module__) for root in _roots()]

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # numba's own cache also imports all that compiling needs, which takes far longer.
        for folder in self._folders:
            path = folder / self._file_name(signature, context.codegen())
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
                # Whoever wrote the file chooses what this process runs.
                if os.fstat(file.fileno()).st_uid in (0, os.geteuid(), Path(__file__).stat().st_uid):
                    stored, code = pickle.load(file)
                    if stored == signature:  # Types that differ may print alike.
                        return CompileResult._rebuild(context, *code)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # addresses in this process
            return
        for folder in self._folders:
            with contextlib.suppress(OSError):
                _write(folder / self._file_name(signature, result.codegen), dumps((signature, result._reduce())))
                _prune(folder.parent)
                return
        _warn_once()

    def _file_name(self, signature: Any, codegen: Any) -> str:
        return f"{self._name}-{_digest(str(signature), codegen.magic_tuple(), bool(numba.config.BOUNDSCHECK))}.nbc"


def _roots() -> list[Path]:
    if numba.config.CACHE_DIR:
        return [Path(numba.config.CACHE_DIR).absolute() / "nextwatch"]
    own = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (A user may have no home.)
    roots = Path(__file__).parent / "__pycache__" / "compiled", Path(own) / "nextwatch"
    return [root for root in roots if root.is_absolute()]


def _version(module: str) -> str:
    tools = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
    return _digest(tools, _sources(module))


@functools.cache
def _sources(module: str) -> str:
    """A digest of a module and of all that it imports from this package, directly or not."""
    source, names = inspect.getsource(sys.modules[module]), []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)]
    return _digest(source, [_sources(name) for name in names if name.startswith("nextwatch.") and name in sys.modules])


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(uuid.uuid4().hex)
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _prune(versions: Path) -> None:
    for old in sorted(versions.iterdir(), key=lambda folder: folder.stat().st_mtime_ns)[:-KEPT]:
        shutil.rmtree(old, ignore_errors=True)


@functools.cache
def _warn_once() -> None:
    log.warning("no folder can keep the compiled code, so each start compiles it again; set NUMBA_CACHE_DIR")
