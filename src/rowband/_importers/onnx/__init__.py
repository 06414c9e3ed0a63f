"""ONNX models.

A file's protocol buffers (`file`, `functions`, `protos`) become plain `nodes`, which the
`translator` turns into the graph's values by the table of `operators`.
"""
