"""The tasks that searches are compared on, one file a family.

The default search's constants are fitted on `DEVELOPMENT`. `HELD_OUT` is for judging them afterwards.
"""

from search_tasks import classic, control, counts, dense, ffb, fine_tuning, sequences

_FAMILIES = ffb, dense, sequences, control, counts, fine_tuning, classic
DEVELOPMENT = {task.__name__: task for family in _FAMILIES for task in family.DEVELOPMENT}
HELD_OUT = {task.__name__: task for family in _FAMILIES for task in family.HELD_OUT}
TASKS = DEVELOPMENT | HELD_OUT
