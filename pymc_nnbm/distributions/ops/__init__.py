"""PyTensor Ops that call the numerical core: log Z, box probabilities and random draws."""
