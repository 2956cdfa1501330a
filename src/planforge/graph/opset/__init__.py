"""Moving a graph to the opset and the operators that a target supports."""
