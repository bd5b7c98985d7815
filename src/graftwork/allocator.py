"""Makes glibc's malloc keep freed memory or give it back, and asks Linux for huge pages.

By default malloc maps each large tensor afresh and unmaps it when freed, so every step pays for its page faults again.
"""

import ctypes
import mmap
import os
import platform
from collections.abc import Iterable
from functools import cache
from itertools import product

import psutil

# Each option is the environment variable that overrides it, its number in mallopt, and its value.
_OPTIONS = (("MALLOC_TRIM_THRESHOLD_", -1, -1), ("MALLOC_TOP_PAD_", -2, 2**28), ("MALLOC_MMAP_MAX_", -4, 0))
# FSDP allocates and frees a layer's weights between long-lived tensors, which would fragment the heap.
_MMAP_LARGE_BLOCKS = (("MALLOC_MMAP_MAX_", -4, 2**16), ("MALLOC_MMAP_THRESHOLD_", -3, 2**23))
_MAX_GAP_BYTES = 2**20
_MADV_COLLAPSE = 25  # since Linux 6.1


def keep_freed_memory(mmap_large_blocks: bool = False) -> None:
    if not (libc := _glibc()):
        return
    for variable, parameter, value in _OPTIONS + (_MMAP_LARGE_BLOCKS if mmap_large_blocks else ()):
        if variable not in os.environ:
            libc.mallopt(parameter, value)


def release_freed_memory(above_bytes: float) -> None:
    """Gives the heap's free pages back to the system, if the process's resident size has passed a mark.

    A freed tensor's place is often a few bytes too small for the next aligned one of its size, so a heap can keep
    growing although what is in use does not.
    """
    if (libc := _glibc()) and psutil.Process().memory_info().rss > above_bytes:
        libc.malloc_trim(0)


def prefer_huge_pages(blocks: Iterable[tuple[int, int]]) -> None:
    """Advises huge pages for blocks of memory, each an address and a size. It works best before they are first written.

    Decoding reads every weight for each token, and with 4 KiB pages a tenth of its time goes to page walks.
    Neighbouring blocks are advised as one, since many weights are smaller than a huge page.
    """
    spans: list[list[int]] = []
    for start, size in sorted(blocks):
        if spans and start - spans[-1][1] <= _MAX_GAP_BYTES:
            spans[-1][1] = max(spans[-1][1], start + size)
        else:
            spans.append([start - start % mmap.PAGESIZE, start + size])
    if libc := _glibc():
        # The second advice is for ranges that malloc has already touched. A kernel that lacks either ignores it.
        for (start, end), advice in product(spans, (mmap.MADV_HUGEPAGE, _MADV_COLLAPSE)):
            libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


@cache
def _glibc() -> ctypes.CDLL | None:
    is_glibc = platform.system() == "Linux" and hasattr(ctypes.CDLL(None), "gnu_get_libc_version")
    return ctypes.CDLL(None) if is_glibc else None
