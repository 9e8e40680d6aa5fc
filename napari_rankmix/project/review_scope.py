"""Which stored reviews and annotations apply to one target of a project, and under which class names."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path

import msgspec

from napari_rankmix.domain.atomic import write_atomically
from napari_rankmix.domain.class_renames import find_class_renames
from napari_rankmix.domain.cohort import Slide, normalize_name
from napari_rankmix.domain.reviews import ARTEFACT, CANNOT_TELL, CLASS_KINDS, Review, ReviewEvent, ReviewKind
from napari_rankmix.domain.tables import resolve_value
from napari_rankmix.domain.targets import LABEL_TARGET, Target
from napari_rankmix.project.filenames import make_file_stem

FORMER_SUFFIX = " (former)"
"""Appended to a stored label whose name now denotes another class, so that it matches no class."""


def is_same_fingerprint(first: str, second: str) -> bool:
    """Return whether one is a prefix of the other, as in `has_fingerprint`. An empty fingerprint matches any."""
    return first.startswith(second) or second.startswith(first)


class ReviewScope:
    """One target's view of what was stored about its slides.

    Tile labels, slide labels and sign-offs belong to a target; grades are shared by all. Each belongs to one scan.
    Whatever stores a class name also stores a digest of the slides' labels at that time, which reveals renames.

    Parameters
    ----------
    directory : Path
        Where the label snapshots are stored, one write-once file for each digest.
    slides : mapping of str to Slide
        The slides that are not withdrawn, with their labels for `target`.
    read_format_1_labels : callable
        Returns the labels by slide id that the project had in format 1; empty if it never had that format.
    migrate : callable or None
        Converts the project to format 2; None if it has that format.
    """

    def __init__(
        self,
        directory: Path,
        target: Target,
        slides: Mapping[str, Slide],
        *,
        withdrawn_ids: Collection[str] = (),
        read_format_1_labels: Callable[[], Mapping[str, str]] = dict,
        migrate: Callable[[], object] | None = None,
    ) -> None:
        self.target = target
        self._directory, self._slides, self._withdrawn_ids = directory, slides, withdrawn_ids
        self._read_format_1_labels, self._migrate = read_format_1_labels, migrate
        self._renames_by_digest: dict[str, dict[str, str | None]] = {}
        self._resolved_labels: dict[tuple[str, str], str] = {}

    def is_in_target(self, target_name: str, slide_id: str, kind: ReviewKind) -> bool:
        """Return whether a review that was made for `target_name` concerns this target and no withdrawn slide."""
        return (target_name == self.target.name or kind == "quality") and slide_id not in self._withdrawn_ids

    def get_scan_suffix(self, slide_id: str) -> str:
        """Return a file name suffix for what belongs to the slide's current scan; empty for its first scan."""
        return "" if self.is_current_scan(slide_id, "") else f"-{make_file_stem(self._slides[slide_id].fingerprint)}"

    def is_current_scan(self, slide_id: str, fingerprint: str) -> bool:
        """Return whether `fingerprint` is that of the slide's current scan. An empty one denotes its first scan."""
        slide = self._slides.get(slide_id)
        return slide is None or is_same_fingerprint(slide.fingerprint, fingerprint or slide.first_fingerprint)

    def is_applied(self, event: ReviewEvent, slide_id: str) -> bool:
        """Return whether `event` was made on the current scan of `slide_id`, and the slide is not withdrawn."""
        return slide_id not in self._withdrawn_ids and self.is_current_scan(slide_id, event.get_fingerprint(slide_id))

    def is_known_label(self, label: str) -> bool:
        """Return whether the resolved `label` is a class, a rare or tile-only class, `ARTEFACT` or `CANNOT_TELL`."""
        return normalize_name(label) in self._known_labels

    def resolve_label(self, label: str, labels_digest: str) -> str:
        """Return the current name of a `label` that was stored with `labels_digest`.

        A label that cannot be followed keeps its name, with `FORMER_SUFFIX` if another class has taken that name.
        It then fails `is_known_label` until the target's `value_map` lists it.
        """
        if (label, labels_digest) not in self._resolved_labels:
            renamed_label = self._get_renames(labels_digest).get(label, label)
            name = label + FORMER_SUFFIX if renamed_label is None else renamed_label
            mapped_name = resolve_value(name, self.target.value_map)
            if not self.is_known_label(name) and self.is_known_label(mapped_name):
                name = mapped_name
            self._resolved_labels[label, labels_digest] = self._known_labels.get(normalize_name(name), name)
        return self._resolved_labels[label, labels_digest]

    def filter_event(self, event: ReviewEvent, *, all_scans: bool = False) -> ReviewEvent:
        """Return `event` with only the reviews that apply, under the current class names. It may have none left.

        With `all_scans`, reviews of earlier scans are kept too.
        """
        fingerprints, reviews = dict(event.scans), []
        for review in event.reviews:
            (slide_id, kind, _), label = review
            if self.is_in_target(event.target, slide_id, kind) and (
                all_scans or self.is_current_scan(slide_id, fingerprints.get(slide_id, ""))
            ):
                name = self.resolve_label(label, event.labels_digest) if kind in CLASS_KINDS else label
                reviews.append(review if name == label else Review(review.key, name))
        return (
            event if (applied_reviews := tuple(reviews)) == event.reviews else event._replace(reviews=applied_reviews)
        )

    def bind_event(self, event: ReviewEvent) -> ReviewEvent:
        """Return `event` with this target, its slides' fingerprints and the label digest, or raise `OSError`."""
        if not event.reviews or self._writes_format_1:
            return event
        slide_ids = dict.fromkeys(review.key.slide_id for review in event.reviews)
        slides = (self._slides[slide_id] for slide_id in slide_ids if slide_id in self._slides)
        return event._replace(
            target=self.target.name,
            scans=tuple((slide.slide_id, slide.fingerprint) for slide in slides if slide.fingerprint),
            labels_digest=self.store_labels(),
        )

    def store_labels(self) -> str:
        """Store the slides' current labels, and return the digest to store beside class names, or raise `OSError`."""
        if self._writes_format_1:
            return ""
        if self._migrate:
            self._migrate()
        if not (path := self._get_labels_path(self._labels_digest)).exists():
            write_atomically(path, msgspec.json.encode(self._labels))
        return self._labels_digest

    @property
    def _writes_format_1(self) -> bool:
        """Whether the defaults describe what is written: format 1 has one target, and one scan for each slide."""
        return self._migrate is not None and self.target.name == LABEL_TARGET

    @cached_property
    def _labels(self) -> dict[str, str]:
        return {slide_id: slide.label for slide_id, slide in self._slides.items() if slide.label}

    @cached_property
    def _labels_digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self._labels, order="sorted")).hexdigest()[:12]

    @cached_property
    def _known_labels(self) -> dict[str, str]:
        target = self.target
        names = (ARTEFACT, CANNOT_TELL, *target.tile_classes, *target.rare_classes, *target.classes)
        return {normalize_name(name): name for name in names}

    def _get_renames(self, labels_digest: str) -> dict[str, str | None]:
        if labels_digest not in self._renames_by_digest:
            self._renames_by_digest[labels_digest] = find_class_renames(self._read_labels(labels_digest), self._labels)
        return self._renames_by_digest[labels_digest]

    def _read_labels(self, labels_digest: str) -> Mapping[str, str]:
        if not labels_digest:
            return self._read_format_1_labels()
        try:
            return msgspec.json.decode(self._get_labels_path(labels_digest).read_bytes(), type=dict[str, str])
        except FileNotFoundError, ValueError:  # A log file that was copied in alone is matched by class name.
            return {}

    def _get_labels_path(self, labels_digest: str) -> Path:
        return self._directory / f"{make_file_stem(labels_digest)}.json"
