"""Host memory for a CPU run. These settings outlast the run, so they apply only in the command's own processes."""

import ctypes
import mmap
import os
import platform
import sys

from swift_megatron.utils.system import may_have_gpu

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_claimed = False


def claim_process() -> None:
    """Say that this process belongs to the `megatron` command, and not to a program that calls `train()`."""
    global _claimed
    _claimed = True


def allocator_environment() -> dict[str, str]:
    """For a process to be started: huge pages, and no caches of small blocks, which keep freed tensors apart."""
    tunables = "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    return {} if may_have_gpu() else {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES") or tunables}


def keep_freed_memory() -> None:
    """glibc hands each micro-batch's activations back to the kernel, and touching fresh pages costs nine times more."""
    if _claimed and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def use_small_pages(address: int, size: int) -> None:
    """For memory of which little may be touched: one byte makes a whole huge page resident."""
    if _claimed and sys.platform == "linux":
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(max(size - skipped, 0))
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_NOHUGEPAGE)


def keep_few_kernels() -> None:
    """oneDNN keeps up to a MiB for each of its last 1,024 shapes, and a pack's length seldom comes again.

    It reads these before its first matmul. A micro-batch has about twenty shapes, of a millisecond each to prepare.
    """
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY") if _claimed else ():
        os.environ.setdefault(name, "24")
