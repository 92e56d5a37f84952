"""What every layer of the controller needs from this machine: the cache folder, processes and git."""
