"""One `Op` record for each op, and the functions that apply them. No module here knows a back end.

A gradient or an ONNX form is itself made of ops, so the modules build on each other in this order:
`sources`, `shape.views`, `shape.filling`, `math.scalars`, `math.elementwise`, `math.reductions`,
and then the rest. `api` lists the public functions.
"""
