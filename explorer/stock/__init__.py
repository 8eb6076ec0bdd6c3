"""Fills a report's tables from stock `torch.compile`. Importing this loads Dynamo and Inductor.

`observer` puts hooks around them and feeds a `Recording` for each compiled callable. The other modules each
turn one kind of their objects into rows. Every private torch name of the explorer is in this package.
"""

from explorer.stock.program import StockProgram
from explorer.stock.watching import watch

__all__ = ["StockProgram", "watch"]
