"""Fetches an interval of a daemon's journal."""

import asyncio
from typing import NamedTuple

import msgspec

from schedd.cli.common.endpoint import Endpoint
from schedd.protocol.journal import Entry, JournalPage

_POLL_S = 0.25
_OVERLAP_NS = 250_000_000  # an entry may be written a little after the time that it bears


class Recording(NamedTuple):
    entries: list[Entry]  # as written, and from earlier too, for jobs that were under way
    start_ns: int
    end_ns: int
    cut_short: bool  # the journal no longer held all that was asked for


async def record_last(endpoint: Endpoint, seconds: float) -> Recording:
    now_ns, lost_before_ns, entries = await _fetch(endpoint, 0)
    return _recording(entries, now_ns - round(seconds * 1e9), now_ns, lost_before_ns)


async def record_next(endpoint: Endpoint, seconds: float) -> Recording:
    """Asks again and again, so that it can outlast the journal."""
    start_ns, _, entries = await _fetch(endpoint, 0)
    seen = dict.fromkeys(entries)
    now_ns, gap_end_ns = start_ns, 0
    while (left_s := seconds - (now_ns - start_ns) / 1e9) > 0:
        await asyncio.sleep(min(_POLL_S, left_s))
        before_ns = now_ns
        now_ns, lost_before_ns, entries = await _fetch(endpoint, max(0, now_ns - _OVERLAP_NS))
        if lost_before_ns > before_ns:  # jobs whose ends fell in the gap would seem never to end
            seen, gap_end_ns = {}, lost_before_ns
        seen |= dict.fromkeys(entries)
    return _recording(list(seen), start_ns, now_ns, gap_end_ns)


def _recording(entries: list[Entry], start_ns: int, end_ns: int, lost_before_ns: int) -> Recording:
    return Recording(entries, max(start_ns, lost_before_ns), end_ns, lost_before_ns > start_ns)


async def _fetch(endpoint: Endpoint, since_ns: int) -> tuple[int, int, list[Entry]]:
    lines = await endpoint.get(f"/journal?since_ns={since_ns}")
    pages: list[JournalPage] = msgspec.json.Decoder(JournalPage).decode_lines(lines)
    return pages[0].now_ns, pages[0].lost_before_ns, [e for page in pages for e in page.entries]
