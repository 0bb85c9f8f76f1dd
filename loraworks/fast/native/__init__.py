"""The fast path's kernels for a CPU, in C++. They are built on first use, and never required."""
