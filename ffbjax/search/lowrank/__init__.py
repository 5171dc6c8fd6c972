"""Children that are never formed. See docs/low-rank.md.

A child moves each matrix by a product of vectors (`factored`). The `interpreter` runs the user's traced loss
on such values, with `rules` for the operations that need not multiply them out. `strategy` draws the moves
and learns from them.
"""
