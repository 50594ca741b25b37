"""FreeUp: the reference network and its runtimes."""
