"""A build of llama.cpp or a fork, through the C interface of its shared libraries.

`library` runs in a child process, because ggml aborts where others raise. `cache_types` asks it what a cache may
be made of. `kernels` is the subject.
"""

from pathlib import Path

from tqconf.text.bad_input import BadInput

BASE = "libggml-base.so"


def library_folder(subject: str) -> Path:
    """Find the build's shared libraries. The user may name a checkout, its build folder or an installation."""
    root = Path(subject.partition(":")[2]).expanduser().absolute()
    for folder in (root, root / "bin", root / "lib", root / "lib64", root / "build" / "bin"):
        if (folder / BASE).is_file():
            return folder
    raise BadInput(f"--tq-subject={subject}: there is no {BASE} in {root}; build with -DBUILD_SHARED_LIBS=ON")


def is_cpu_build(subject: str) -> bool:
    """Tell whether the subject is a build of ggml that has no CUDA backend."""
    return subject.startswith("ggml:") and not any(library_folder(subject).glob("libggml-cuda.so*"))
