from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from schedd.devices import load_record
from schedd.devices.mig import planner
from schedd.devices.mig.state import freshly_booted
from schedd.errors import ScheddError
from tests.devices.mig.rig import LAYOUTS, THOR_PAIR, config


def plan(record_name, partitions):
    return planner.plan(freshly_booted(load_record(record_name)), config(partitions).partitions)


@pytest.mark.parametrize(
    ("gpu", "partition", "profile"),
    [
        ("h100", {"sms": 16}, "1g.10gb"),
        ("h100", {"sms": 17}, "1g.20gb"),
        ("h100", {"sms": 61}, "4g.40gb"),
        ("a100", {"sms": 1}, "1g.5gb"),
        ("rtx", {"sms": 46}, "1g.24gb"),
        ("rtx", {"sms": 47, "graphics": True}, "2g.48gb+gfx"),
        ("thor", {"sms": 8}, "1g.0gb+me"),
        ("thor", {"sms": 9}, "2g.0gb+gfx"),
        ("thor", {"sms": 4, "graphics": True}, "2g.0gb+gfx"),
        ("thor", {"sms": 20}, "3g.0gb"),
    ],
)
def test_sms_picks_the_smallest_profile_that_works(gpu, partition, profile):
    assert plan(gpu, {"a": partition}).layout["a"].profile.name == profile


def test_placements_are_kept_and_the_rest_fit_around_them():
    layout = plan("a100", {"a": "3g.20gb", "b": {"profile": "1g.5gb", "placement": 2}}).layout
    assert {name: str(placed.placement) for name, placed in layout.items()} == {
        "a": "4:4",
        "b": "2:1",
    }


@pytest.mark.parametrize(
    ("gpu", "partitions", "reason"),
    [
        ("rtx", {"a": "1g.24gb+gfx", "b": "2g.48gb+gfx"}, r"a and b each have a graphics.*1g.24gb"),
        ("rtx", {"a": {"profile": "1g.24gb", "graphics": True}}, r"cannot draw.*1g.24gb\+gfx"),
        ("h100", {"a": {"sms": 16, "graphics": True}}, "no MIG profile that can draw"),
        ("h100", {"a": "3g.20gb"}, r"partitions.a.profile.*no profile '3g.20gb'.*3g.40gb \(60"),
        ("h100", {"a": {"sms": 133}}, r"has 133 SMs.*7g.80gb"),
        ("h100", {"a": {}}, "has no size"),
        ("h100", {}, r"at least one \[partitions"),
        ("h100", {"a": "7g.80gb", "b": "1g.10gb"}, r"do not fit.*a \(7g.80gb\) needs 0:8"),
        ("h100", {"a": "1g.10gb+me", "b": "1g.10gb+me"}, "2 need .* has room for 1"),
        ("h100", {"a": {"profile": "3g.40gb", "placement": 2}}, "choose from 0, 4"),
        ("a30", {n: {"profile": "1g.6gb", "placement": 1} for n in "ab"}, "do not fit"),
        ("thor", {"a": "1g.0gb"}, r"hang.*1g.0gb\+me"),
        ("thor", {"a": "1g.0gb+gfx"}, "hang"),
        ("thor", {"a": "2g.0gb", "b": "1g.0gb+me"}, r"must be \+gfx"),
        ("thor", {"a": "3g.0gb+gfx", "b": "1g.0gb+me"}, "needs the whole GPU"),
        ("jetson-thor-t5000-cuda13.0", THOR_PAIR, "needs JetPack 7.2"),
        ("orin", {"a": {"sms": 8}}, 'has no MIG: set split = "green"'),
    ],
)
def test_refusals_give_the_reason_and_the_choices(gpu, partitions, reason):
    with pytest.raises(ScheddError, match=reason):
        plan(gpu, partitions)


def test_only_thor_is_warned_about():
    assert "VIC, PVA and OFA" in plan("thor", THOR_PAIR).warnings[0]
    assert "2g.0gb is little tried" in plan("thor", {"a": "2g.0gb"}).warnings[-1]
    assert plan("h100", {"a": "3g.40gb"}).warnings == []


@pytest.mark.parametrize("gpu", ["thor", "orin", "h100"])
def test_no_split_leaves_a_whole_gpu_alone(gpu):
    assert planner.plan(freshly_booted(load_record(gpu)), None).steps == []


@given(st.sampled_from(sorted(LAYOUTS)), st.lists(st.integers(1, 70), min_size=1, max_size=5))
def test_a_layout_gives_every_partition_its_sms_on_slices_of_its_own(gpu, sizes):
    try:
        wanted = list(plan(gpu, {f"p{i}": {"sms": n} for i, n in enumerate(sizes)}).layout.values())
    except ScheddError:
        assert len(sizes) > 1 or sizes[0] > load_record(gpu).sm_count
        return
    for placed, sms in zip(wanted, sizes, strict=True):
        assert placed.profile.sms >= sms or (placed.profile.name == "1g.0gb+me" and sms <= 8)
    for one, other in combinations(wanted, 2):
        assert not one.placement.overlaps(other.placement)
