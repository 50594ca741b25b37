"""An office of real clients and servers in network namespaces, with attacks and other changes."""
