"""Detect renamed classes by comparing the slides' labels before and after a change of table or value map."""

from collections import Counter, defaultdict
from collections.abc import Mapping

MIN_SLIDE_COUNT = 2
"""A change to a class with fewer slides is a corrected label, and never a rename."""


def find_class_renames(old_labels: Mapping[str, str], new_labels: Mapping[str, str]) -> dict[str, str | None]:
    """Return the new name of each renamed class, given non-empty labels by slide id. Other classes are absent.

    A class is renamed if its slides, apart from corrections to other classes, moved to one name that no other class
    has. The value is None if its old name now denotes another class and its own successor is unknown. That includes
    classes that exchanged names, which cannot be distinguished from a table whose labels were inverted by mistake.
    """
    transitions: dict[str, Counter[str]] = defaultdict(Counter)
    for slide_id, old_label in old_labels.items():
        if new_label := new_labels.get(slide_id):
            transitions[old_label][new_label] += 1
    # A tie resolves to the unchanged name, and then alphabetically.
    successors = {
        name: min(counts, key=lambda new_name: (-counts[new_name], new_name != name, new_name))
        for name, counts in transitions.items()
    }
    moved = {name: new for name, new in successors.items() if new != name and transitions[name][new] >= MIN_SLIDE_COUNT}
    predecessor_counts, current_names = Counter(successors.values()), set(new_labels.values())
    renames: dict[str, str | None] = {}
    for name, successor in moved.items():
        is_reused = name in moved.values()
        if name in current_names and not is_reused:
            continue
        is_one_to_one = predecessor_counts[successor] == 1 and transitions[name].keys() <= predecessor_counts.keys()
        if is_one_to_one and not _is_in_cycle(name, moved):
            renames[name] = successor
        elif is_reused:
            renames[name] = None
    return renames


def _is_in_cycle(start_name: str, successors: Mapping[str, str]) -> bool:
    name = start_name
    for _ in successors:
        if name not in successors:
            return False
        if (name := successors[name]) == start_name:
            return True
    return False
