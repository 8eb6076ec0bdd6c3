"""The bytecode interpreter: frames, objects, builtins and pending writes."""
