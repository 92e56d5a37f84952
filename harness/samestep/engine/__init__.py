"""Running cases. The command line, the pytest plugin, searches and the Python API all go through its `Session`."""
