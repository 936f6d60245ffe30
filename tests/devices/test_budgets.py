import pytest
from hypothesis import given
from hypothesis import strategies as st

from schedd.admission.bandwidth import budget_bandwidth, theoretical_gbps
from schedd.admission.residency import Kernel, blocks_per_sm, occupancy, resident_threads
from schedd.devices import load_record
from schedd.devices.architectures import table_values
from schedd.devices.catalog import bundled_names

DEVICES = [load_record(n) for n in ("agx-xavier", "a100", "agx-orin", "h100", "thor", "gb10")]
THOR, H100 = load_record("thor"), load_record("h100")
UNPUBLISHED = {"datasheet_bandwidth_gbps": None, "measured_bandwidth_gbps": None}


# The answers of CUDA 13.0's cuda_occupancy.h, for each of DEVICES.
@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks"),
    [
        (32, 16, 0, [32, 32, 16, 32, 24, 24]),
        (65, 16, 0, [21, 21, 16, 21, 16, 16]),
        (1024, 32, 0, [2, 2, 1, 2, 1, 1]),
        (1025, 16, 0, [0, 0, 0, 0, 0, 0]),
        (64, 41, 0, [20, 20, 16, 20, 20, 20]),
        (96, 168, 0, [4, 4, 4, 4, 4, 4]),
        (384, 168, 0, [1, 1, 1, 1, 1, 1]),
        (416, 152, 0, [0, 0, 0, 0, 0, 0]),
        (256, 255, 0, [1, 1, 1, 1, 1, 1]),
        (32, 16, 7169, [13, 20, 16, 28, 24, 12]),
        (32, 16, 8193, [11, 17, 16, 24, 24, 10]),
        (128, 64, 49152, [2, 3, 3, 4, 4, 2]),
        (128, 64, 101376, [0, 1, 1, 2, 2, 1]),
        (128, 64, 101377, [0, 1, 1, 2, 2, 0]),
        (384, 168, 232448, [0, 0, 0, 1, 1, 0]),
    ],
)
def test_residency_is_that_of_cudas_calculator(threads, registers, shared_bytes, blocks):
    kernel = Kernel(1, threads, registers, shared_bytes)
    assert [blocks_per_sm(device, kernel) for device in DEVICES] == blocks


@given(
    st.sampled_from(DEVICES),
    st.builds(Kernel, *(st.integers(1, most) for most in (5000, 1024, 255, 240_000))),
)
def test_resident_blocks_never_outgrow_an_sm(device, kernel):
    blocks = blocks_per_sm(device, kernel)
    assert blocks * kernel.threads_per_block * kernel.registers <= device.registers_per_sm
    assert blocks * kernel.shared_bytes <= device.shared_memory_per_sm_bytes
    assert resident_threads(device, 8, kernel) <= 8 * device.max_threads_per_sm
    assert 0 <= occupancy(device, kernel) <= 1


@pytest.mark.parametrize(("blocks", "threads"), [(3, 3 * 1024), (1000, 12 * 1024)])
def test_resident_threads_are_bounded_by_the_grid_and_the_partition(blocks, threads):
    assert resident_threads(THOR, 12, Kernel(blocks, 1024, 32, 0)) == threads


@pytest.mark.parametrize("name", bundled_names())
def test_a_bundled_record_budgets_its_datasheet_and_agrees_with_the_tables(name):
    record = load_record(name)
    assert budget_bandwidth(record) == (record.datasheet_bandwidth_gbps, "datasheet")
    table = table_values(record.compute_capability)
    assert table
    assert table == {key: getattr(record, key) for key in table}


def test_bandwidth_figures_have_an_order_of_preference():
    def budget(**changes):
        return budget_bandwidth(H100.model_copy(update=changes))

    assert budget(timed_copy_gbps=2800.0) == (2800, "measured")
    assert budget(datasheet_bandwidth_gbps=None) == (2693, "measured")
    assert budget(**UNPUBLISHED) == (pytest.approx(3352.3, abs=0.1), "attribute")


@pytest.mark.parametrize(
    ("name", "formula"), [("gb10", 546.1), ("agx-orin", 41.6), ("cuda13.0", None), ("thor", 273.0)]
)
def test_the_formula_is_never_a_budget_on_an_integrated_gpu(name, formula):
    record = load_record(name).model_copy(update=UNPUBLISHED)
    assert theoretical_gbps(record) == (formula and pytest.approx(formula, abs=0.05))
    assert budget_bandwidth(record) is None
