"""The tracer runs Python bytecode on fake tensors. It gives an FX graph, guards, and code that commits the effects.

Its folders are layers: core, python, record, speculate, ops, intrinsics, repeat. Each imports only those before it. A
function takes the trace as the narrowest context that serves it: `Context`, `PythonContext` or `RecordContext`. Only
`tracer.py` knows the whole. `capture.py` drives it, and `rebuild.py` writes what runs after the graph.

Tracing is deterministic and has no effects. So a trace that has gone too far needs no undo log: it is made again.
"""
