"""Selects the tests that `--quick` runs."""

from collections import defaultdict

TRAINING_TESTS_PER_FILE = 2


def select_quick_tests(items):
    """Return the first case of each test function that is not marked slow, in the order of `items`.

    Functions that use the `config` fixture train a model and take most of the time, so only `TRAINING_TESTS_PER_FILE`
    of those in each file are returned, evenly spaced.
    """
    first_cases = {}
    for item in items:
        if not item.get_closest_marker("slow"):
            first_cases.setdefault((item.path, item.originalname), item)
    selected = set()
    training_tests_by_file = defaultdict(list)
    for item in first_cases.values():
        if "config" in item.fixturenames:
            training_tests_by_file[item.path].append(item)
        else:
            selected.add(item)
    for tests in training_tests_by_file.values():
        selected.update(
            tests[index * len(tests) // TRAINING_TESTS_PER_FILE] for index in range(TRAINING_TESTS_PER_FILE)
        )
    return [item for item in items if item in selected]
