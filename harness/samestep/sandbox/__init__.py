"""Having the kernel confine a checked command, so that it changes no file and reaches no server."""
