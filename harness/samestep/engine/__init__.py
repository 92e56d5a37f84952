"""Running cases. The command line and the pytest plugin are both thin fronts over `Engine`."""
