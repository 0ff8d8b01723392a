"""The declaration of a data set: how its paths name labels, its split, its protocol and its published figures."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from workbench.core.errors import WorkbenchError
from workbench.core.labels import LABELS
from workbench.core.validation import validate_choice
from workbench.data.protocols import Protocol

Labels = dict[str, str]
PATTERN_FIELDS = ("subject", "condition", "take", "view", "camera", "role")
ANY_FILE = "/[^/]*"


@dataclass(frozen=True)
class QuotedTable:
    """Percentages from a paper. ``columns`` are spelt as ``wb.table`` spells them; ``rows`` maps methods to values."""

    source: str
    columns: tuple[str, ...]
    rows: Mapping[str, tuple[float | None, ...]] = field(hash=False)


@dataclass(frozen=True)
class PublishedResults:
    """The size of a data set's test set, and the closed-set and open-set figures that papers report on it."""

    subject_count: int
    sequence_count: int
    closed_set: QuotedTable | None = None
    open_set: QuotedTable | None = None


@dataclass(frozen=True)
class Layout:
    """Everything that the library knows of one data set or directory convention.

    Parameters
    ----------
    name
        The value of ``layout=``.
    example
        The path of one frame, for error messages.
    paths
        Regular expressions for the end of ``directory/of/sequence/first-file``. Named groups become labels.
    protocol
        A ``Protocol``, or the name of a registered one.
    card
        The name of a bundled data card, or the absolute path of a Markdown file without its ``.md`` suffix.
    split
        A function from a sequence's labels to ``"train"``, ``"test"`` or ``""``.
    tidy
        A function that rewrites the labels that a path gives.
    standard
        Whether this is one published set of people, whose subject names mean the same in every copy.
    has_subject
        Whether a name is one of a standard data set's subjects.
    views
        All views of a standard data set, where other data is likely to borrow its naming.
    partition_key
        The labels that a partition's ``PROBE_SET`` joins with hyphens, in order.
    published
        The test set's size and the figures to quote beside it.

    Examples
    --------
    >>> paths = (r"p(?P<subject>\\d+)/cam(?P<view>\\d)/[^/]*",)
    >>> layout = wb.data.layouts.Layout("corridor", "p07/cam1/001.png", paths)
    >>> layout.parse_labels("data/p07/cam1", "001.png")
    {'subject': '07', 'view': '1'}
    """

    name: str
    example: str
    paths: tuple[str, ...]
    protocol: Protocol | str = "general"
    card: str = "own-data"
    split: Callable[[Labels], str] | None = None
    tidy: Callable[[Labels], Labels] = dict
    standard: bool = False
    has_subject: Callable[[str], bool] = bool
    views: tuple[str, ...] = ()
    partition_key: tuple[str, ...] = LABELS
    published: PublishedResults | None = None

    @property
    def protocol_name(self) -> str:
        return self.protocol if isinstance(self.protocol, str) else self.protocol.name

    @cached_property
    def _expressions(self) -> list[re.Pattern[str]]:
        return [re.compile(f"(?:^|/){path}$") for path in self.paths]

    def parse_labels(self, path: str, sample: str) -> Labels | None:
        """Return the labels of the sequence at ``path`` whose first file is ``sample``, or None if it does not fit."""
        for expression in self._expressions:
            if match := expression.search(f"{path}/{sample}"):
                return self.tidy({name: value or "" for name, value in match.groupdict().items()})
        return None

    def identify_dataset(self, rows: Sequence[Labels], *, is_guessed: bool) -> str | None:
        """Return the data set's name if ``rows`` are part of it, or None if they only borrow its naming.

        A guessed layout that declares ``views`` needs more evidence: all of them, or a test set's worth of subjects.
        """
        subjects = {row.get("subject", "") for row in rows} - {""}
        if not self.standard or not all(map(self.has_subject, subjects)):
            return None
        if not is_guessed or not self.views:
            return self.name
        views = {row.get("view", "") for row in rows}
        is_large = self.published is not None and len(subjects) >= self.published.subject_count
        return self.name if views == set(self.views) or (views < set(self.views) and is_large) else None

    def with_pattern(self, pattern: str) -> "Layout":
        """Return this declaration with paths such as ``{subject}/{view}/{take}``; ``*`` matches within a name."""
        tokens = re.split(r"\{([^{}]*)\}", pattern.replace("\\", "/").strip("/"))
        fields = tokens[1::2]
        for name in fields:
            validate_choice("pattern field", name, PATTERN_FIELDS)
        if "subject" not in fields:
            raise WorkbenchError(f"pattern={pattern!r} has no {{subject}}. Add it, as in '{{subject}}/{{take}}'.")
        expression = ""
        for index, token in enumerate(tokens):
            if index % 2 == 0:
                expression += "[^/]*".join(map(re.escape, token.split("*")))
            else:
                expression += f"(?P={token})" if token in tokens[1:index:2] else f"(?P<{token}>[^/]+?)"
        # The pattern may end at the directory, at a video's name without its suffix, or at a frame's file name.
        paths = (expression + r"(?i:\.(?:avi|m4v|mkv|mov|mp4|mpe?g|webm|wmv))?" + ANY_FILE, expression)
        return replace(self, example=pattern, paths=paths)
