"""The options that `@gm.case` and `golden.run` have in common."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from gm.compare.rules import Rules
from gm.errors import UsageError, Waiver
from gm.names import suggestion

ALLOW_WORDS = get_args(Waiver)
Words = str | Iterable[str]


@dataclass(frozen=True)
class Options:
    backward: bool = False
    rules: Rules = field(default_factory=Rules)
    libraries: tuple[str, ...] = ()
    allow: frozenset[str] = frozenset()

    @classmethod
    def parse(
        cls,
        backward: bool = False,
        compare: object = None,
        tolerance: object = None,
        libraries: Words = (),
        allow: Words = (),
    ) -> Options:
        waived = frozenset(words_among(allow, ALLOW_WORDS, "allow"))
        return cls(backward, Rules.parse(compare, tolerance), as_words(libraries), waived)

    def without_gradients(self) -> Options:
        """Patterns that name only gradients go too, since one that matches nothing is an error."""
        if not self.backward:
            return self
        rules = self.rules
        compare = {pattern: each for pattern, each in rules.compare.items() if pattern.partition(".")[0] != "grad"}
        tolerance = {pattern: each for pattern, each in rules.tolerance.items() if pattern.partition(".")[0] != "grad"}
        return replace(self, backward=False, rules=Rules(compare, tolerance, rules.blanket))


def as_words(words: Words) -> tuple[str, ...]:
    return (words,) if isinstance(words, str) else tuple(words or ())


def words_among(words: Words, known: Sequence[str], option: str) -> tuple[str, ...]:
    given = as_words(words)
    for word in given:
        if word not in known:
            raise UsageError(f"`{option}` takes {', '.join(known)}, not {word!r}.{suggestion(str(word), known)}")
    return given
