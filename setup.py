"""Builds the native kernels. All else about the package is in setup.cfg."""

import importlib.util
import os
import platform
from pathlib import Path

from setuptools import Extension, setup

KERNELS = Path("hyperjax/native/kernels")
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-DNDEBUG",
    "-ffp-contract=fast",
    "-fvisibility=hidden",
    "-Wall",
    "-Wextra",
]
# Each instruction set gets a library of its own, lest the linker mix their inline functions.
# hyperjax/native/library.py chooses among them.
X86 = {"baseline": [], "avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mfma"]}
ARM = {"neon": []}
BY_MACHINE = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}
# For CI: a warning is an error, and so is a library that does not build.
IS_STRICT = os.environ.get("HYPERJAX_STRICT_BUILD") == "1"


def kernels(name: str, flags: list[str]) -> Extension:
    jaxlib = importlib.util.find_spec("jaxlib")
    headers = ["-isystem", str(Path(jaxlib.origin).with_name("include"))] if jaxlib else []
    return Extension(
        f"hyperjax.native._{name}",
        sources=sorted(path.as_posix() for path in KERNELS.glob("*.cc")),
        depends=sorted(path.as_posix() for path in KERNELS.glob("*.h")),
        extra_compile_args=[*FLAGS, *flags, *headers, *(["-Werror"] if IS_STRICT else [])],
        optional=not IS_STRICT,  # Without a compiler, the JAX backends serve.
    )


instruction_sets = BY_MACHINE.get(platform.machine().lower(), {"baseline": []})
setup(ext_modules=[kernels(name, flags) for name, flags in instruction_sets.items()])
