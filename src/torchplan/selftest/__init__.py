"""torchplan selftest: this machine's kernels and devices, checked from the wheel alone."""
