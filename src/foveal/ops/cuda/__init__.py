"""The CUDA back end. Only `backend` and the kernels need Triton."""
