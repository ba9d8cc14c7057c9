"""The Plan class."""

from typing import Any, NamedTuple


class Plan(NamedTuple):
    """Which row holds each slot once the slots are sorted by expert. Every field is i32.

    There are N = T * W slots, L experts, and M rows in blocks of B. docs/dispatch.md has the rules.
    """

    counts: Any = None  # [L]: slots per expert
    offsets: Any = None  # [L + 1]: where each run starts, then where the last one ends
    sorted_slots: Any = None  # [M]: each row's slot; N in padding
    slot_rows: Any = None  # [T, W]: each slot's row; -1 for a slot left out
    block_experts: Any = None  # [M / B]: each block's expert; -1 for none
    num_padded: Any = None  # [1]: offsets[L]
