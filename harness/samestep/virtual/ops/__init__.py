"""The dispatch mode, and the ways in which CUDA's operators differ from the CPU's."""
