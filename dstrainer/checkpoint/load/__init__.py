"""Match stored tensors to live ones, and fill fragments from them."""
