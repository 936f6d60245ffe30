from pathlib import Path

import pytest

from schedd import devices
from schedd.devices import Placement, load_record
from schedd.devices.catalog import bundled_names, mig_record_for
from schedd.errors import ScheddError

H100 = (Path(devices.__file__).with_name("records") / "h100-80gb.toml").read_text()


@pytest.mark.parametrize("name", bundled_names())
def test_a_bundled_record_is_consistent_and_cites_its_sources(name):
    record = load_record(name)
    assert record.name == name
    assert record.sources
    assert all(source.startswith("https://") for source in record.sources)
    for profile in record.mig_profile:
        assert profile.sms <= record.sm_count
        assert profile.graphics == profile.name.endswith("+gfx")
        assert profile.instances <= max(len(profile.placements), 1)


@pytest.mark.parametrize(
    ("short", "name"),
    [("thor", "jetson-thor-t5000"), ("H100", "h100-80gb"), ("agx-xavier", "jetson-agx-xavier")],
)
def test_part_of_a_name_will_do(short, name):
    assert load_record(short).name == name


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("xavier", "one of jetson-agx-xavier, jetson-xavier-nx$"),
        ("a10", "one of a100-40gb, a30"),
        ("missing.toml", "cannot be read"),
    ],
)
def test_a_name_that_picks_no_single_record_is_refused(name, reason):
    with pytest.raises(ScheddError, match=reason):
        load_record(name)


def test_a_file_is_read(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text('left_out = ["cuda_version"]\n' + H100.replace("h100-80gb", "mine"))
    record = load_record(str(path))
    assert (record.name, record.sm_count) == ("mine", 132)
    assert record.mig_profile[-1].placements == (Placement(0, 8),)


@pytest.mark.parametrize(
    ("right", "wrong", "reason"),
    [
        ("sm_count", "sm_cuont", "sm_cuont: unknown key; did you mean 'sm_count'"),
        ("memory_mib = 81152", "memory_mb = 1", "mig_profile.6.memory_mb: .*'memory_mib'"),
        ('"0:8"', '"0-8"', "'0-8' is not a placement"),
        ('"9.0"', '"sm_90"', "not a compute capability"),
        ("id = 20", "id = 19", "two have the id 19"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, right, wrong, reason):
    path = tmp_path / "bad.toml"
    path.write_text(H100.replace(right, wrong))
    with pytest.raises(ScheddError, match=reason):
        load_record(str(path))


@pytest.mark.parametrize(
    ("device_name", "name"),
    [
        ("NVIDIA Thor", "jetson-thor-t5000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000-blackwell"),
        ("NVIDIA A30X", None),
        ("NVIDIA H100 PCIe", None),
        ("Orin", None),
    ],
)
def test_mig_profiles_are_found_by_the_drivers_name_for_the_gpu(device_name, name):
    assert getattr(mig_record_for(device_name), "name", None) == name
