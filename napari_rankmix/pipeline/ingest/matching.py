"""Match names in tables and file names to slide paths and ids."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath

from napari_rankmix.domain.errors import RankmixError
from napari_rankmix.domain.formatting import format_truncated_list
from napari_rankmix.slides.files import get_slide_stem

SERIES_SUFFIX_PATTERN = re.compile(r"(\d+|[a-z])$")
MAX_SUGGESTION_COUNT = 20
"""Only this many names get a fuzzy search, since each search is linear in the number of candidates."""


class NameIndex:
    """An index of relative paths or slide ids, searchable with or without directories and a slide extension."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths_by_suffix: dict[str, list[str]] = defaultdict(list)
        self._paths_by_stem: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            for path_suffix in _list_path_suffixes(path):
                self._paths_by_suffix[path_suffix].append(path)
                self._paths_by_stem[get_slide_stem(path_suffix)].append(path)

    def find_matches(self, name: str) -> list[str]:
        """Return the best matches for `name`, which may have directories or an extension that the paths lack.

        A path in another directory than the one that `name` states is no match.
        """
        for path_suffix in _list_path_suffixes(name):
            suffix_matches = self._paths_by_suffix.get(path_suffix, [])
            exact_matches = [path for path in suffix_matches if _normalize_path(path) == path_suffix]
            matches = exact_matches or suffix_matches or self._paths_by_stem.get(get_slide_stem(path_suffix), [])
            if matches := [path for path in matches if have_same_directory(name, path)]:
                return matches
        return []


def list_directories(name: str) -> list[str]:
    """Return the case-folded directory components of `name`, outermost first."""
    return [part for part in _normalize_path(name).casefold().split("/")[:-1] if part not in ("", ".", "..")]


def have_same_directory(first: str, second: str) -> bool:
    """Return whether the directories of one name end with those of the other, as in "x/a/1", "a/1" and "1"."""
    pairs = zip(reversed(list_directories(first)), reversed(list_directories(second)), strict=False)
    return all(first_part == second_part for first_part, second_part in pairs)


def are_sibling_directories(name: str, path: str) -> bool:
    """Return whether the relative `name` and `path` part at directories of one series, as "siteA" and "siteB" are."""
    if PureWindowsPath(name).anchor:  # An absolute path is from another machine, or from before the files were moved.
        return False
    pairs = zip(reversed(list_directories(name)), reversed(list_directories(path)), strict=False)
    pair = next((pair for pair in pairs if pair[0] != pair[1]), ())
    return len({SERIES_SUFFIX_PATTERN.sub("", part, 1) for part in pair}) == 1


def get_short_name(name: str) -> str:
    """Return the stem of `name` without directories if it has a slide extension, and otherwise `name` itself."""
    path = _normalize_path(name)
    return get_slide_stem(PurePosixPath(path).name) if get_slide_stem(path) != path else name


def add_suggestions(names: list[str], candidates: Iterable[str]) -> list[str]:
    """Return `names`, each annotated with its closest fuzzy match among `candidates`, for use in a message."""
    candidates_by_key = {_compute_fuzzy_key(candidate): candidate for candidate in candidates}
    close_keys = {
        name: difflib.get_close_matches(_compute_fuzzy_key(name), candidates_by_key, 1, 0.8)
        for name in names[:MAX_SUGGESTION_COUNT]
    }
    return [
        f"{name} (is it {candidates_by_key[close_keys[name][0]]}?)" if close_keys.get(name) else name for name in names
    ]


def find_respelled_names(names: Iterable[str], candidates: Iterable[str]) -> dict[str, str]:
    """Return the candidate of each of `names` that differs from one only in case, punctuation or leading zeros."""
    candidates_by_key = {_compute_fuzzy_key(candidate): candidate for candidate in candidates}
    return {name: candidate for name in names if (candidate := candidates_by_key.get(_compute_fuzzy_key(name)))}


def group_files_by_slide(
    slide_ids: Collection[str], path: Path, suffixes: tuple[str, ...]
) -> tuple[dict[str, list[Path]], list[str]]:
    """Return the files at or below `path` by the slide id in their name, and an error message for any others.

    Only files with one of `suffixes` count. Raise `RankmixError` if none matches a slide.
    """
    if not path.exists():
        raise RankmixError(f"{path} does not exist. Check the path.")
    paths = sorted(path.rglob("*")) if path.is_dir() else [path]
    files = [
        file for file in paths if file.suffix.lower() in suffixes and not file.name.startswith(".") and file.is_file()
    ]
    if not files:
        raise RankmixError(f"{path} has no {', '.join(suffixes)} file. Check the path.")
    name_index = NameIndex(slide_ids)
    files_by_id: dict[str, list[Path]] = defaultdict(list)
    unmatched_names = []
    for file in files:
        if len(matched_ids := name_index.find_matches(file.stem)) == 1:
            files_by_id[matched_ids[0]].append(file)
        elif not file.stem.endswith("_patches"):  # TRIDENT's coordinate files have this suffix.
            unmatched_names.append(file.name)
    unmatched_list = format_truncated_list(add_suggestions(unmatched_names, slide_ids))
    error_message = f"Named after no slide of the project: {unmatched_list}. Rename them."
    if not files_by_id:
        raise RankmixError(error_message)
    return files_by_id, [error_message] if unmatched_names else []


def _list_path_suffixes(path: str) -> list[str]:
    """Return ["a/b/c", "b/c", "c"] for "a/b/c"."""
    parts = _normalize_path(path).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _normalize_path(name: str) -> str:
    # macOS file names are in NFD form, whereas spreadsheets use NFC.
    return unicodedata.normalize("NFC", name).replace("\\", "/")


def _compute_fuzzy_key(name: str) -> str:
    """Return the short name without case, punctuation and leading zeros."""
    return re.sub(r"[\W_]|(?<!\d)0+(?=\d)", "", get_short_name(name).casefold())
