"""C++ kernels for a CPU. They are compiled for the user's processor on first use."""
