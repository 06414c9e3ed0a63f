"""Reading ONNX files into models."""
