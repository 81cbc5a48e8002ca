"""claw's own CPU kernels, in C++. Each has a twin in torch, which runs on a GPU and where there is no compiler."""
