"""Export to ONNX. It needs the ``export`` extra."""
