"""The search for hyperparameters that every model in a study gets, and the record of its runs."""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Results:
    """A file of finished runs, which are not run again."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)

    @classmethod
    def add_option(cls, parser: argparse.ArgumentParser, study: str) -> None:
        kept = str(Path(tempfile.gettempdir(), f"ffbjax-{study}.jsonl"))
        parser.add_argument(
            "--results", type=cls, default=kept, help="keeps finished runs; delete it to start afresh"
        )

    def of(self, label: list[Any], run: Callable[[], Any]) -> Any:
        with self.path.open("a+") as file:
            file.seek(0)
            for *done, result in map(json.loads, file):
                if done == label:
                    return result
            print(json.dumps([*label, result := run()]), file=file)
        return result


def climb[Rungs: Any](score: Callable[[Rungs], float], here: Rungs, noise: float) -> Rungs:
    """Move one setting by one rung while the best such move raises the score by more than `noise`.

    `here` is a NamedTuple of integers: each setting's place on its ladder.
    """
    moves = [
        here._replace(**{name: rung + step}) for name, rung in here._asdict().items() for step in (-1, 1)
    ]
    best = max(moves, key=score)
    return climb(score, best, noise) if round(score(best) - score(here), 6) > noise else here
