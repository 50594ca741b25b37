"""DisenMamba's Triton kernels. Import this only on the GPU path."""
