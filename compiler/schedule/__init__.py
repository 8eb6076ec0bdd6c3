"""Layout, inline or store, fusion, loop order and the memory plan."""
