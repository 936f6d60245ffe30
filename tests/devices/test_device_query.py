import textwrap

import pytest

from schedd.admission.bandwidth import budget_bandwidth
from schedd.devices import load_record
from schedd.errors import ScheddError

START = "./deviceQuery Starting...\n\n CUDA Device Query (Runtime API) version\n\n"
THOR = """\
Device 0: "NVIDIA Thor"
  CUDA Driver Version / Runtime Version          13.2 / 13.2
  CUDA Capability Major/Minor version number:    11.0
  Total amount of global memory:                 125492 MBytes (131587801088 bytes)
  (020) Multiprocessors, (128) CUDA Cores/MP:    2560 CUDA Cores
  GPU Max Clock rate:                            1049 MHz (1.05 GHz)
  Memory Clock rate:                             4266 Mhz
  Memory Bus Width:                              256-bit
  L2 Cache Size:                                 33554432 bytes
  Total amount of shared memory per block:       49152 bytes
  Total shared memory per multiprocessor:        233472 bytes
  Maximum number of threads per multiprocessor:  1536
  Maximum number of threads per block:           1024
  Integrated GPU sharing Host Memory:            Yes
"""
# deviceQueryDrv's form, cut short.
XAVIER = """\
Device 1: "Xavier"
  CUDA Driver Version:                           10.2
  CUDA Capability Major/Minor version number:    7.2
  Total amount of global memory:                 7771 MBytes (8148922368 bytes)
  ( 6) Multiprocessors, ( 64) CUDA Cores/MP:     384 CUDA Cores
  Memory Clock rate:                             1109 Mhz
  Memory Bus Width:                              256-bit
  L2 Cache Size:                                 524288 bytes
...
"""


@pytest.fixture
def pasted(tmp_path):
    def load(text, gpu_index=0, encoding="utf-8"):
        path = tmp_path / "query.txt"
        path.write_bytes(text.encode(encoding))
        return load_record(str(path), gpu_index)

    return load


@pytest.mark.parametrize(
    "text",
    [
        START + THOR,
        "\ufeff" + (START + THOR).replace("\n", "\r\n"),
        f"Mine says:\n```\nme@robot:~$ ./deviceQuery\n{THOR}Result = PASS\n```\n",
        textwrap.indent(THOR, "> "),
        textwrap.fill(" ".join(THOR.split()), 50, break_on_hyphens=False),
        THOR.replace("  ", "\u00a0\t").replace('"NVIDIA Thor"', "\u201cNVIDIA Thor\u201d"),
        THOR + START + THOR,
    ],
    ids=["plain", "windows", "fenced", "quoted", "rewrapped", "typeset", "twice"],
)
def test_a_paste_gives_the_devices_record(pasted, text):
    record = pasted(text)
    about = {"name", "notes", "sources", "from_architecture_tables", "mig_capable"}
    assert record.model_dump(exclude=about) == load_record("thor").model_dump(exclude=about)
    assert record.from_architecture_tables == [
        "max_blocks_per_sm",
        "registers_per_sm",
        "shared_memory_per_block_optin_bytes",
    ]


def test_what_is_not_printed_comes_from_the_tables(pasted):
    record = pasted(XAVIER)
    assert (record.cuda_version, record.max_threads_per_sm) == ("10.2", 2048)
    assert record.integrated
    assert {"integrated", "max_threads_per_sm"} <= set(record.from_architecture_tables)


@pytest.mark.parametrize(
    ("sms", "budget"), [("( 6)", (51.2, "datasheet")), ("(008)", (137, "datasheet")), ("(4)", None)]
)
def test_a_datasheet_figure_needs_more_than_the_name(pasted, sms, budget):
    assert budget_bandwidth(pasted(XAVIER.replace("( 6)", sms))) == budget


@pytest.mark.parametrize(("cuda", "mig"), [("13.0", False), ("13.1", False), ("13.10", True)])
def test_thor_has_mig_profiles_from_the_release_that_brought_them(pasted, cuda, mig):
    record = pasted(THOR.replace("13.2", cuda))
    assert (bool(record.mig_profile), record.mig_capable) == (mig, mig)


def test_one_of_several_devices_is_chosen_by_number(pasted):
    assert "device 0 of those that it lists" in pasted(THOR + XAVIER).notes[1]
    assert pasted(THOR + XAVIER, 1).device_name == "Xavier"
    with pytest.raises(ScheddError, match="no device 2, only 0: NVIDIA Thor, 1: Xavier"):
        pasted(THOR + XAVIER, 2)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (START + "cudaGetDeviceCount returned 100\nResult = FAIL\n", "a run that found a GPU"),
        (THOR.partition("  L2")[0], "no readable 'L2 Cache Size' line"),
        (THOR.replace("(020)", "(000)"), "0 in its 'Multiprocessors' line"),
        (THOR.replace("11.0", "19.0"), "no table of limits for compute capability 19.0"),
        (THOR + XAVIER.replace("Device 1", "Device 0"), "runs of deviceQuery that differ"),
        ("", "neither a device record nor deviceQuery's output"),
    ],
    ids=["failed", "cut", "zero", "unknown", "two", "empty"],
)
def test_an_unusable_paste_is_explained(pasted, text, reason):
    with pytest.raises(ScheddError, match=f"query.txt: .*{reason}"):
        pasted(text)


def test_utf_16_is_named(pasted):
    with pytest.raises(ScheddError, match="save it as UTF-8"):
        pasted(THOR, encoding="utf-16")
