"""The parts of `%%compile`.

`flags` reads the magic's line, and `source` and `statements` prepare the cell. While `run` executes it,
`interception` catches calls, `choosing` says which to compile, `registry` finds the history that each belongs to,
and `programs` makes the call under the chosen engine.
"""
