"""Access to the local machine: GPUs, processes, memory, file locks, downloads and progress output."""
