"""Whichever step fails, the GPU ends with the old layout or the new one."""

import pynvml
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from schedd.devices import load_record
from schedd.devices.mig import planner
from schedd.devices.mig.state import freshly_booted
from schedd.devices.partitions.acquire import ensure_layout
from schedd.errors import ScheddError
from tests.devices.mig.rig import LAYOUTS, THOR_PAIR, config, reset, rigged

ERRORS = [
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_IN_USE,
    pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES,
    pynvml.NVML_ERROR_UNKNOWN,
]


def bring_to(partitions):
    return reset() if partitions is None else ensure_layout(config(partitions))


def fail_at_every_step(gpu, prepare, new, error=pynvml.NVML_ERROR_UNKNOWN):
    """Returns the number of steps."""
    with rigged(gpu) as rig:
        prepare(rig)
        bring_to(new)
        after = rig.card.layout, len(rig.host.holders)

    step = 0
    while True:
        with rigged(gpu) as rig:
            card, host = rig.card, rig.host
            prepare(rig)
            before, services = (card.layout, len(host.holders)), host.services
            failing = len(card.changes) + step
            card.faults = {failing: error}
            expected = after
            try:
                bring_to(new)
            except ScheddError:
                expected = before
            assert (card.layout, len(host.holders)) == expected
            assert card.pending == card.enabled
            if failing >= len(card.changes):
                assert expected == after
                return step
            refused_start = card.changes[failing].removeprefix("start ")
            assert services - {refused_start} <= host.services <= services

            bring_to(new)
            assert (card.layout, len(host.holders)) == after
        step += 1


@pytest.mark.parametrize("gpu", LAYOUTS)
@pytest.mark.parametrize(("old", "new"), [(None, 0), (0, 1), (1, 0), (0, None)])
def test_each_gpu(gpu, old, new):
    old, new = (None if index is None else LAYOUTS[gpu][index] for index in (old, new))
    assert fail_at_every_step(gpu, lambda rig: bring_to(old), new) >= 3


@pytest.mark.parametrize(
    ("old", "new"), [(None, THOR_PAIR), (THOR_PAIR, {"a": "3g.0gb"}), (THOR_PAIR, None)]
)
def test_thor_through_nvidia_smi(old, new):
    def prepare(rig):
        rig.use_smi_only()
        bring_to(old)

    assert fail_at_every_step("thor", prepare, new) >= 10


@pytest.mark.parametrize("new", [{"a": "7g.80gb"}, {"a": "4g.40gb", "b": "2g.20gb"}])
def test_instances_made_by_hand_come_back_as_they_were(new):
    def prepare(rig):
        rig.card.split_by_hand("4g.40gb", 0, 1, 1, 2)
        rig.card.split_by_hand("2g.20gb", 4)

    assert fail_at_every_step("h100", prepare, new) >= 5


def test_thors_1g_instance_comes_back_beside_a_busy_2g_instance(thor, caplog):
    bring_to(THOR_PAIR)
    before = thor.card.layout
    thor.card.launch("tensorrt", thor.card.instance("2g.0gb+gfx").computes[0])
    thor.card.faults = {len(thor.card.changes) + 4: pynvml.NVML_ERROR_UNKNOWN}
    with pytest.raises(ScheddError, match=r"could not destroy GPU instance 1g.*\nThe GPU has the"):
        bring_to({"display": "2g.0gb+gfx"})
    assert thor.card.layout == before
    assert "keeper could not start again" in caplog.text


@st.composite
def layouts(draw, gpu):
    """Any that the planner accepts, or None for MIG off."""
    state = freshly_booted(load_record(gpu))
    partitions = {}
    for profile in draw(st.lists(st.sampled_from(state.profiles), max_size=5)):
        start = draw(st.sampled_from([None, *(p.start for p in profile.placements)]))
        larger = partitions | {f"p{len(partitions)}": {"profile": profile.name, "placement": start}}
        try:
            planner.plan(state, config(larger).partitions)
        except ScheddError:
            continue
        partitions = larger
    return partitions or None


@pytest.mark.parametrize("gpu", LAYOUTS)
@settings(max_examples=12)
@given(data=st.data(), error=st.sampled_from(ERRORS))
def test_any_two_layouts(gpu, data, error):
    old, new = data.draw(layouts(gpu)), data.draw(layouts(gpu))
    assume(old != new)
    steps = fail_at_every_step(gpu, lambda rig: bring_to(old), new, error)
    assert steps or (old and new)
