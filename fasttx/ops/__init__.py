"""The functions: argument checks, the choice of kernel, autograd and torch.compile."""
