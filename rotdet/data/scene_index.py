"""Looks up scenes by stem, and uses directory names to choose among equal stems."""

from collections import defaultdict
from collections.abc import Iterator

from rotdet.structures.names import normalize_scene_name

Qualifiers = tuple[str, ...]


class SceneIndex[Item]:
    """Items by normalized stem and qualifiers, as conventions.get_qualifiers returns them."""

    def __init__(self) -> None:
        self._exact: dict[tuple[str, Qualifiers], list[Item]] = defaultdict(list)
        self._by_suffix: dict[tuple[str, Qualifiers], list[Item]] = defaultdict(list)
        self._all_qualifiers: set[Qualifiers] = set()

    def add(self, stem: str, qualifiers: Qualifiers, item: Item) -> None:
        """Insert item."""
        key = normalize_scene_name(stem)
        self._exact[key, qualifiers].append(item)
        self._all_qualifiers.add(qualifiers)
        for start in range(len(qualifiers) + 1):
            self._by_suffix[key, qualifiers[start:]].append(item)

    def search(self, stem: str, base: Qualifiers, stated: Qualifiers = ()) -> Iterator[list[Item]]:
        """Yield lists of candidates, from the most to the least specific match.

        base are the qualifiers of the file that refers to the scene, and stated those of the path that it gives.
        """
        key, qualifiers = normalize_scene_name(stem), base + stated
        yield self._exact.get((key, qualifiers), [])
        for start in range(len(qualifiers)):
            yield self._by_suffix.get((key, qualifiers[start:]), [])
        if qualifiers and qualifiers in self._all_qualifiers:
            return  # the directory exists, so an equal stem elsewhere is another scene
        yield self._exact.get((key, base), [])
        yield self._by_suffix.get((key, ()), [])
