"""DisenMamba's numba kernels. Only `autograd` imports torch."""
