"""Takes a call to a backend by the way that autograd, compilers and transforms allow."""
