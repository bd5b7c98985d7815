"""Makes glibc's malloc keep freed memory.

By default it maps each large tensor afresh and unmaps it when freed, so every step pays for its page faults again.
"""

import ctypes
import os
import platform

# The environment variable that would set it, mallopt's parameter, and the value.
_OPTIONS = (("MALLOC_TRIM_THRESHOLD_", -1, -1), ("MALLOC_TOP_PAD_", -2, 2**28), ("MALLOC_MMAP_MAX_", -4, 0))
# FSDP allocates and frees a layer's weights between tensors that stay. The heap would strand each such block.
_MAPPING = (("MALLOC_MMAP_MAX_", -4, 2**16), ("MALLOC_MMAP_THRESHOLD_", -3, 2**23))


def keep_freed_memory(but_large_blocks: bool = False) -> None:
    if platform.system() != "Linux" or not hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        return
    for variable, parameter, value in _OPTIONS + _MAPPING * but_large_blocks:
        if variable not in os.environ:
            libc.mallopt(parameter, value)
