"""One declaration for each data set, and the registry that holds them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from workbench.core.errors import WorkbenchError, format_items
from workbench.core.labels import get_column
from workbench.core.validation import validate_choice
from workbench.data.layouts import ANY_FILE, Labels, Layout, PublishedResults, QuotedTable
from workbench.data.protocols import (
    GENERAL,
    Protocol,
    Roles,
    get_take_numbers,
    select_by_role,
    select_by_take,
    select_earlier_half,
)

LAYOUTS: dict[str, Layout] = {}
PROTOCOLS: dict[str, Protocol] = {GENERAL.name: GENERAL}
MAX_GUESS_SAMPLE_COUNT = 500


def register_layout(layout: Layout) -> Layout:
    """Add a data set to those that ``wb.data.load``, ``wb.load``, ``wb.evaluate`` and ``wb.table`` know.

    Parameters
    ----------
    layout
        The declaration. It replaces a registered one of the same name.

    Returns
    -------
    ``layout``.

    Examples
    --------
    >>> from workbench.data.datasets import LAYOUTS, Layout, register_layout
    >>> layout = register_layout(Layout("corridor", "p07/cam1/001.png", (r"p(?P<subject>\\d+)/cam(?P<view>\\d)/.*",)))
    >>> LAYOUTS.pop("corridor").protocol
    'general'
    """
    if isinstance(layout.protocol, Protocol):
        PROTOCOLS[layout.protocol.name] = layout.protocol
    validate_choice("protocol", layout.protocol_name, PROTOCOLS)
    LAYOUTS[layout.name] = layout
    return layout


def get_protocols() -> dict[str, Protocol]:
    return PROTOCOLS


def resolve_layout(name: str | None, pattern: str | None) -> Layout | None:
    """Return the layout that ``layout=`` and ``pattern=`` specify, or None if it has to be guessed."""
    if name:
        validate_choice("layout", name, [layout.name for layout in LAYOUTS.values() if layout.example])
    if pattern:
        return (LAYOUTS[name] if name else PLAIN).with_pattern(pattern)
    return LAYOUTS[name] if name else None


def guess_layout(locations: Sequence[tuple[str, str]]) -> Layout:
    """Return the first layout that most of these (path, first file) pairs follow."""
    sample = locations[:: max(len(locations) // MAX_GUESS_SAMPLE_COUNT, 1)]
    # Any three levels of pickles follow OpenGait's generic layout, so it is tried last and on pickles only.
    candidates = [(layout, sample) for layout in LAYOUTS.values() if layout is not OPENGAIT]
    candidates.append((OPENGAIT, [location for location in sample if location[1].endswith(".pkl")]))
    for layout, eligible in candidates:
        if sum(layout.parse_labels(*location) is not None for location in eligible) > len(sample) / 2:
            return layout
    return PLAIN


def get_card_name(attrs: Mapping[Any, Any]) -> str:
    """Return the data card of a walks index. Data that only borrows a data set's naming does not get its card."""
    layout = LAYOUTS.get(attrs["layout"], PLAIN)
    return PLAIN.card if layout.standard and attrs["dataset"] != layout.name else layout.card


def format_supported_layouts() -> str:
    examples = "".join(f"\n  {layout.name}: {layout.example}" for layout in LAYOUTS.values() if layout.example)
    return f'The supported layouts are:{examples}\nAny other tree needs a pattern="{{subject}}/{{view}}/{{take}}".'


def make_layout_error(layout: Layout, paths: Sequence[str]) -> WorkbenchError:
    return WorkbenchError(
        f"No path follows {layout.example!r}. Found: {format_items(paths, 5)}. "
        f"Change layout= or pattern=. {format_supported_layouts()}"
    )


def _match_numbers(first: int, last: int) -> Callable[[str], bool]:
    return lambda subject: subject.isdecimal() and first <= int(subject) <= last


def _split_by_number(is_training: Callable[[int], bool]) -> Callable[[Labels], str]:
    def get_split(labels: Labels) -> str:
        if not labels["subject"].isdecimal():
            return ""
        return "train" if is_training(int(labels["subject"])) else "test"

    return get_split


# The closed-set figures are from Tables 3 to 6 of the first paper, and the open-set ones from Tables 1 and 2 of the
# second. None has been reproduced here.
VPNET_PAPER = "Ma et al., CVPR 2024"
EVIDENTIAL_PAPER = "Lin et al., arXiv 2211.08007"
ANY_PICKLE = r"/(?:[^/]*\.pkl)?"  # exported features have the same three labels, and no file name

CASIA_A_SUBJECTS = "fyc hy ljg lqf lsl ml nhz rj syj wl wq wyc xch xxj yjf zc zdx zjg zl zyf"
register_layout(
    Layout(
        "casia-a",
        "fyc/00_1/fyc-00_1-001.png",
        (r"(?P<subject>[^/]+)/(?P<view>00|45|90)_(?P<take>[1-4])" + ANY_FILE,),
        protocol=Protocol("casia-a", select_by_take([3, 4], [1, 2]), "takes 1 or 2, and 3 or 4", by_view=True),
        card="casia-a",
        standard=True,
        has_subject=lambda subject: subject in CASIA_A_SUBJECTS.split(),
    )
)


def _select_casia_b(embeddings: xr.DataArray) -> Roles:
    conditions, takes = np.strings.lower(get_column(embeddings, "condition")), get_take_numbers(embeddings)
    gallery = (conditions == "nm") & (takes >= 1) & (takes <= 4)
    return np.isin(conditions, ["nm", "bg", "cl"]) & ~gallery, gallery


CASIA_B_TAKE = r"(?P<condition>nm|bg|cl)-(?P<take>0\d)"
register_layout(
    Layout(
        "casia-b",
        "001/nm-01/090/001-nm-01-090-001.png",
        (
            rf"(?P<subject>\d{{3}})/{CASIA_B_TAKE}/(?P<view>\d{{3}}){ANY_FILE}",
            rf"(?P<subject>\d{{3}})-{CASIA_B_TAKE}-(?P<view>\d{{3}})(?:-\d+\.\w+|\.\w+/)",
        ),
        protocol=Protocol(
            "casia-b",
            _select_casia_b,
            "nm takes 01 to 04, and other nm, bg or cl walks",
            by_view=True,
            by_condition=True,
        ),
        card="casia-b",
        split=_split_by_number(lambda number: number <= 74),
        standard=True,
        has_subject=_match_numbers(1, 124),
        views=tuple(f"{angle:03d}" for angle in range(0, 181, 18)),
        published=PublishedResults(
            subject_count=50,
            sequence_count=5_500,
            closed_set=QuotedTable(
                VPNET_PAPER,
                ("NM", "BG", "CL", "Mean"),
                {
                    "GaitSet": (95.0, 87.2, 70.4, 84.2),
                    "GaitPart": (96.2, 91.5, 78.7, 88.8),
                    "GaitGL": (97.4, 94.5, 83.6, 91.8),
                    "GaitBase": (97.6, 94.0, 77.4, 89.8),
                    "VPNet-T": (98.3, 96.3, 90.0, 94.9),
                },
            ),
            open_set=QuotedTable(
                EVIDENTIAL_PAPER,
                ("0%", "15%", "25%", "35%", "45%", "55%"),
                {
                    "GaitSet": (91.81, 79.45, 71.05, 61.66, 53.13, 44.11),
                    "GaitSet + residual": (91.38, 82.00, 76.28, 72.21, 68.51, 63.90),
                    "GaitPart": (92.61, 80.07, 70.96, 61.16, 52.85, 44.39),
                    "GaitPart + residual": (90.95, 81.89, 74.70, 69.76, 65.24, 61.09),
                    "GaitGL": (94.78, 82.45, 73.37, 63.85, 54.34, 44.97),
                    "GaitGL + residual": (93.79, 84.66, 78.33, 73.22, 69.71, 65.83),
                },
            ),
        ),
    )
)

OUMVLP_VIEW = r"(?P<view>0[0-9][05]|1[89][05]|2[1-7][05])"
register_layout(
    Layout(
        "oumvlp",
        "Silhouette_000-00/00001/0001.png",
        (
            rf"Silhouette_{OUMVLP_VIEW}-(?P<take>0[01])/(?P<subject>\d{{5}}){ANY_FILE}",
            rf"(?P<subject>\d{{5}})/(?P<take>0[01])/{OUMVLP_VIEW}{ANY_FILE}",
        ),
        protocol=Protocol("oumvlp", select_by_take([0], [1]), "takes 00 and 01", by_view=True),
        card="oumvlp",
        split=_split_by_number(lambda number: number % 2 == 1 and number != 10307),
        standard=True,
        has_subject=_match_numbers(1, 10307),
        views=tuple(f"{start + angle:03d}" for start in (0, 180) for angle in range(0, 91, 15)),
        published=PublishedResults(
            subject_count=5_154,
            sequence_count=133_780,
            closed_set=QuotedTable(
                VPNET_PAPER,
                ("Rank-1",),
                {"GaitSet": (87.1,), "GaitPart": (88.7,), "GaitGL": (89.7,), "GaitBase": (90.0,), "VPNet-M": (92.4,)},
            ),
            open_set=QuotedTable(
                EVIDENTIAL_PAPER,
                ("7%", "15%", "25%", "35%", "45%", "55%"),
                {
                    "GaitSet": (87.34, 79.71, 70.35, 61.80, 52.29, 42.73),
                    "GaitSet + residual": (88.14, 86.64, 85.16, 84.26, 83.84, 84.09),
                    "GaitPart": (88.80, 80.97, 71.39, 62.65, 52.96, 43.23),
                    "GaitPart + residual": (89.88, 88.41, 86.96, 86.03, 85.53, 85.68),
                    "GaitGL": (90.17, 82.15, 72.35, 63.45, 53.58, 43.68),
                    "GaitGL + residual": (91.52, 90.27, 89.03, 88.21, 87.82, 87.87),
                },
            ),
        ),
    )
)

register_layout(
    Layout(
        "gait3d",
        "0000/camid0_videoid2/seq0/human_crop_f11627.png",
        (r"(?P<subject>\d{4})/(?P<view>camid(?P<camera>\d+)_videoid\d+)/(?P<take>seq\d+)" + ANY_FILE,),
        protocol=Protocol(
            "gait3d", select_by_role, "the PROBE_SET of Gait3D's JSON file, passed as partition= when loading"
        ),
        card="gait3d",
        standard=True,
        has_subject=_match_numbers(0, 3999),
        partition_key=("subject", "view", "take"),
        published=PublishedResults(
            subject_count=1_000,
            sequence_count=6_369,
            closed_set=QuotedTable(
                VPNET_PAPER,
                ("Rank-1", "Rank-5"),
                {
                    "GaitSet": (36.7, 58.3),
                    "GaitPart": (28.2, 47.6),
                    "GaitGL": (29.7, 48.5),
                    "GaitBase": (65.6, None),
                    "VPNet-L": (75.4, 87.1),
                },
            ),
        ),
    )
)


def _select_grew(embeddings: xr.DataArray) -> Roles:
    is_labelled, conditions = get_column(embeddings, "subject") != "", get_column(embeddings, "condition")
    is_first = np.where(np.isin(conditions, ["01", "02"]), conditions == "01", select_earlier_half(embeddings))
    return is_labelled & ~is_first, is_labelled & is_first


def _complete_grew_labels(labels: Labels) -> Labels:
    role, subject = labels.get("role") or "gallery", labels.get("subject", "")
    # GREW's two halves reuse the same numbers for different people.
    return labels | {"role": role, "subject": f"{subject}train" if role == "train" else subject}


# GREW's published figures come from its server, on probes without labels, so no local score is comparable with them.
GREW_CLIP = r"(?P<take>[A-Za-z0-9]{8})"
register_layout(
    Layout(
        "grew",
        "train/00001/4XPn5Z28/00001.png",
        (
            rf"(?P<role>train|gallery)/(?:[^/]+/)*?(?P<subject>\d{{5}})/{GREW_CLIP}{ANY_FILE}",
            rf"(?P<role>probe|distractor)s?/(?:[^/]+/)*?{GREW_CLIP}{ANY_FILE}",
            rf"(?P<subject>\d{{5}})(?P<role>train)/00/{GREW_CLIP}{ANY_PICKLE}",
            rf"(?P<subject>\d{{5}})/(?P<condition>0[12])/{GREW_CLIP}{ANY_PICKLE}(?P<role>)",
        ),
        protocol=Protocol(
            "grew",
            _select_grew,
            "two labelled walks of each subject",
            note="Unofficial: GREW's own score comes only from its server",
        ),
        card="grew",
        split=lambda labels: {"train": "train", "distractor": ""}.get(labels["role"], "test"),
        tidy=_complete_grew_labels,
        standard=True,
    )
)

register_layout(
    Layout(
        "kth",
        "person01_walking_d1_uncomp.avi",
        (r"person(?P<subject>\d\d)_walking_(?P<condition>d\d)_uncomp\.avi/",),
        card="kth",
    )
)
OPENGAIT = register_layout(
    Layout(
        "opengait",
        "subject/type/view/view.pkl",
        (r"(?P<subject>[^/]+)/(?P<condition>[^/]+)/(?P<view>[^/]+)" + ANY_PICKLE,),
    )
)
PLAIN = register_layout(Layout("plain", "subject/.../frames, or subject/video", ()))
register_layout(Layout("synthetic", "", (), protocol="casia-b", card="synthetic-walkers"))
