"""Workers in this process. Everything that they are sent, and return, is copied as it would be for another process."""

import pickle
from itertools import cycle


def sent(value):
    return pickle.loads(pickle.dumps(value))


class Workers:
    """One worker for each subject, taking tasks in turn. They are interrupted after `fails_after` tasks."""

    def __init__(self, *subjects, fails_after=None):
        self.interfaces = [subject.interface for subject in subjects]
        self.count = len(subjects)
        self.turns = cycle(range(self.count))
        self.tasks = []
        self.fails_after = fails_after

    def share(self, build):
        return [sent(build)(interface) for interface in self.interfaces]

    def __call__(self, tasks, state=None):
        for task in tasks:
            if len(self.tasks) == self.fails_after:
                raise KeyboardInterrupt
            self.tasks.append(task)
            yield sent(sent(task)((state or self.interfaces)[next(self.turns)]))
