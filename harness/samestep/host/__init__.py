"""What every layer of the controller needs from this machine: paths, the cache folder, processes and git."""
