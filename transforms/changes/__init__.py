"""The change feed: what each commit inserted, updated and deleted. Nothing here imports Beam, or changes its rows.

A commit's events are the difference between its rows and its parent's. `feed` finds them in four steps:
`commits` chooses the commits, `positions` finds the rows that each adds and removes, `rows` reads those rows, and
`difference` compares them, in `parts` if they are many. `log` appends the events to a changelog table.
"""
