"""A position in a list of items to review."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from napari_rankmix.analysis.worklist import WorklistItem, remove_shown_items
from napari_rankmix.domain.reviews import ReviewKey


@dataclass(eq=False)
class ItemCursor:
    """The items of the worklist or the gallery, and the index of the current one."""

    items: list[WorklistItem] = field(default_factory=list)
    index: int | None = None
    shown_items: dict[int, WorklistItem] = field(default_factory=dict)
    """By index, the items that have been the current one, in that order."""

    def __post_init__(self) -> None:
        if self.index is not None:
            self.move_to(self.index)

    @property
    def current(self) -> WorklistItem | None:
        """The item at `index`, or None before the first step."""
        return None if self.index is None else self.items[self.index]

    def move_to(self, index: int) -> None:
        """Make the item at `index` the current one."""
        self.index, self.shown_items[index] = index, self.items[index]

    def find_index(self, key: ReviewKey) -> int | None:
        """Return the index of the item with `key`, or None. Of several, return the last that was shown."""
        indices = [index for index, item in enumerate(self.items) if item.key == key]
        return next((index for index in reversed(indices) if index in self.shown_items), next(iter(indices), None))

    def replace_upcoming_items(self, items: Iterable[WorklistItem]) -> None:
        """Keep the items that have been shown, including the current one, and continue with `items`."""
        shown_items = list(self.shown_items.values())
        if self.index is not None:
            self.index = list(self.shown_items).index(self.index)
        self.items = shown_items + remove_shown_items(items, shown_items)
        self.shown_items = dict(enumerate(shown_items))
