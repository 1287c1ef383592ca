"""Converts what formats 1 to 3 stored. No other package knows their layouts.

| Format | What it changed |
|---|---|
| 2 | Files record their run. The statistics of `diagnose()` are variables. |
| 3 | Remainders and low-bit sums have 16 bits, and some slots 32. |
| 4 | `Tracking` has variables. AutoMuon has Adam's units, and more clocks. |
"""
