"""torch modules and checkpoints, by way of ONNX. torch is imported only when one is given."""
