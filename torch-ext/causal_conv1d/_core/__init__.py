"""What all the other folders share: calls, their checks and results, and the state of PyTorch."""
