"""DisenMamba: the reference network and its kernels."""
