"""Set-up shared by the tests and the docstring examples."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hyperjax as hj
import hyperjax.data

# Tests simulate devices and call the CPU's kernels, so they and their child processes leave any GPU
# alone. `make test-gpu` takes those that suit one there, without TF32's rounding.
ON_GPU = bool(os.environ.get("HYPERJAX_TEST_GPU"))
os.environ["JAX_PLATFORMS"] = "cuda,cpu" if ON_GPU else "cpu"
jax.config.update("jax_platforms", os.environ["JAX_PLATFORMS"])
if ON_GPU:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    stored_run = Path(__file__).parent / "tests" / "training" / "stored" / "version1"
    doctest_namespace.update(hj=hj, jax=jax, jnp=jnp, np=np, stored_run=stored_run)


@pytest.fixture(autouse=True, scope="session")
def _compilation_and_caches(tmp_path_factory):
    """Keeps out of the user's cache. Tests and their child processes share what they compile."""
    compiled = tmp_path_factory.mktemp("compiled")
    options = {
        "jax_compilation_cache_dir": str(compiled),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
        "jax_disable_most_optimizations": True,  # Small tests spend their time in LLVM.
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        for name, value in options.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        yield


@pytest.fixture
def optimised():
    """XLA's optimisations, which users have and most tests do without."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
