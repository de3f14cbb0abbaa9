"""An ONNX embedding model as an `OnnxNet`, op by op."""
