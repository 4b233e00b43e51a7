"""Running chains of large values in blocks. `passes.blockwise` and `"attention"` are its clients.

`chains` finds the values, `stages` gives readers that lie far apart their own copies, and `planner`
makes each stage a call. When that is lowered, `tiling` picks the axes and `loops` runs the blocks.
"""
