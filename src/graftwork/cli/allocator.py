"""Makes glibc's malloc keep freed memory.

By default it maps each large tensor afresh and unmaps it when freed, so every step pays for its page faults again.
"""

import ctypes
import os
import platform

# The environment variable that would set it, mallopt's parameter, and the value.
_OPTIONS = (("MALLOC_TRIM_THRESHOLD_", -1, -1), ("MALLOC_TOP_PAD_", -2, 2**28), ("MALLOC_MMAP_MAX_", -4, 0))


def keep_freed_memory() -> None:
    if platform.system() != "Linux" or not hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        return
    for variable, parameter, value in _OPTIONS:
        if variable not in os.environ:
            libc.mallopt(parameter, value)
