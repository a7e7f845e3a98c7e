"""The simulator, on traffic whose right answer can be worked out by hand."""

import json
import math
import subprocess
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from fanwall.errors import FanwallError
from fanwall_bench.simulate import options
from fanwall_bench.simulate.designs import DESIGNS
from fanwall_bench.simulate.engine import simulate, study
from fanwall_bench.simulate.hardware import GIGA, PRESETS, Hardware
from fanwall_bench.simulate.sources import load_traffic
from fanwall_bench.simulator_check import Run, calibrated, compare
from fanwall_lab.firewall import FANWALL
from fanwall_replay.pcap import PcapWriter
from tests.support.traffic import SERVER, Connection

ELEPHANT = load_traffic("elephant")
STRIPE = 64 * 1500
TURN = 2 * STRIPE
AS_PLAIN = Hardware(efficiency=1, head_efficiency=1)
EXACT = replace(AS_PLAIN, agent_speed=math.inf, head=0, delay=1e-9, hop=0)


def flows(tmp_path, text, encoding="utf-8"):
    (tmp_path / "flows.csv").write_bytes(text.encode(encoding))
    return load_traffic(str(tmp_path / "flows.csv"))


def gigabits(traffic, hardware, design, servers):
    return simulate(traffic, hardware, design, servers).throughput / GIGA


def test_ten_cards_of_52_gigabits_carry_500_to_520_under_uniform_traffic():
    cards = replace(PRESETS["high-end"], server_speed=52 * GIGA)
    assert 500 <= gigabits(load_traffic("uniform"), cards, "paper-ideal", 10) <= 520


@pytest.mark.parametrize(
    "design", ["pin-hash", "pin-round-robin", "pin-least-loaded", "exchange-state"]
)
def test_a_flow_that_stays_whole_gets_one_server(design):
    result = simulate(ELEPHANT, EXACT, design, 8)
    assert (result.throughput, result.utilisation) == approx((GIGA, 1 / 8))


@pytest.mark.parametrize("design", ["paper-ideal", "fanwall"])
def test_a_spread_flow_gets_them_all(design):
    assert gigabits(ELEPHANT, EXACT, design, 8) == approx(8)


def test_a_head_takes_its_time_at_home():
    assert gigabits(ELEPHANT, replace(EXACT, head=0.25e9), "fanwall", 8) == approx(4)


def test_heads_and_tails_each_have_their_own_efficiency():
    """A quarter of the flow at half of 1 Gb/s, and the rest at three times 1 Gb/s."""
    hardware = replace(EXACT, head=0.25e9, head_efficiency=0.5, efficiency=3)
    assert gigabits(ELEPHANT, hardware, "fanwall", 1) == approx(1 / (0.25 / 0.5 + 0.75 / 3))
    assert gigabits(ELEPHANT, hardware, "pin-hash", 1) == approx(1)


@pytest.mark.parametrize("servers", [1, 4])
def test_a_suspect_costs_five_packets_of_plain_suricata_besides_the_prefilter(servers):
    hardware = replace(EXACT, efficiency=2, suspect=0.01)
    assert gigabits(ELEPHANT, hardware, "fanwall", servers) == approx(servers / (1 / 2 + 5 * 0.01))


@pytest.mark.parametrize("servers", [1, 2, 8])
def test_a_home_filters_its_own_stripes_at_its_own_speed(servers):
    hardware = replace(EXACT, helper_speed=0.5 * GIGA)
    assert gigabits(ELEPHANT, hardware, "fanwall", servers) == approx(1 + (servers - 1) / 2)


@pytest.mark.parametrize("servers", [1, 2, 8])
def test_each_helper_waits_for_each_of_the_others(servers):
    result = simulate(ELEPHANT, replace(EXACT, stall=0.1), "fanwall", servers)
    use = 1 / (1 + 0.1 * (servers - 1))
    assert (result.throughput / GIGA, result.utilisation) == approx((servers * use, use))
    assert result.limit == "servers"


def test_a_flow_stays_home_if_stalls_would_slow_it():
    assert gigabits(ELEPHANT, replace(EXACT, stall=2), "fanwall", 4) == approx(1)


CALIBRATING = {1: Run(100, 1, 0, 0), 6: Run(300, home_use=0.8, helpers_use=4, home_share=0.2)}


def test_calibration_tells_speeds_from_stalls():
    """Helpers carry 240 Mb/s on 4 servers' time. The home's own 60 take 0.6 of its 0.8."""
    hardware = calibrated(CALIBRATING)
    speeds = hardware.server_speed, hardware.helper_speed, hardware.agent_speed
    assert speeds == approx((100e6, 60e6, 1500e6))
    assert hardware.stall == approx(0.25 / 5)
    assert 1000 * gigabits(ELEPHANT, hardware, "fanwall", 6) == approx(300, rel=1e-3)


def test_no_predicted_run_is_an_input_of_the_simulator():
    def simulated(rate):
        runs = dict.fromkeys((2, 4, 8), Run(rate, *[rate / 1000] * 3)) | CALIBRATING
        return [row.simulated_megabits_per_second.median for row in compare("noise", [runs]).rows]

    assert simulated(100) == simulated(200) == sorted(simulated(100))


@pytest.mark.parametrize(
    ("change", "throughput", "limit"),
    [
        ({"agent_speed": 3 * GIGA}, 3, "home"),
        ({"flow_limit": 2 * GIGA}, 2, "sender"),
        ({"link_speed": 5 * GIGA}, 5 * 1500 / 1520, "hand-over"),
        ({"window": 3 * TURN}, 3, "window"),
        ({"switch_speed": 6 * GIGA}, 6, "switch"),
    ],
)
def test_the_part_that_is_full_sets_the_pace_and_is_named(change, throughput, limit):
    result = simulate(ELEPHANT, replace(EXACT, **change), "fanwall", 8)
    assert (result.throughput / GIGA, result.limit) == (approx(throughput, rel=1e-5), limit)


def test_state_that_travels_with_each_packet_fills_the_backplane():
    hardware = replace(EXACT, backplane=10 * GIGA, state=13_500)
    assert gigabits(ELEPHANT, hardware, "paper-ideal", 8) == approx(1)


@pytest.mark.parametrize("speed", [0.02, 0.5, 10])
def test_by_default_a_home_passes_the_records_of_thirty_plain_servers(speed):
    hardware = replace(EXACT, agent_speed=None, server_speed=speed * GIGA, window=math.inf)
    assert gigabits(ELEPHANT, hardware, "fanwall", 50) == approx(30 * speed)


@pytest.mark.parametrize(("preset", "share"), [(None, 0.5), ("mid-end", 1), ("high-end", 1)])
def test_heads_run_at_half_speed_except_on_the_papers_cards(preset, share):
    hardware = options.hardware(preset, {"server_speed": "1G"})
    assert gigabits(load_traffic("uniform"), hardware, "fanwall", 1) == approx(share, rel=1e-3)


@pytest.mark.parametrize("servers", [1, 2, 4, 8])
def test_by_default_a_server_clears_a_tail_twice_as_fast_as_plain_suricata(servers):
    """A spread packet also costs its home a thirtieth of an inspection, for its record."""
    rate = servers / (1 / 2 + (1 / 30 if servers > 1 else 0))
    assert gigabits(ELEPHANT, Hardware(), "fanwall", servers) == approx(rate, rel=0.01)
    assert gigabits(ELEPHANT, Hardware(), "pin-hash", servers) == approx(1, rel=0.01)


def test_the_reorder_buffer_holds_one_delay_of_traffic_and_a_turn_for_each_helper():
    result = simulate(ELEPHANT, replace(EXACT, delay=1e-3), "fanwall", 8)
    assert result.reorder_buffer == approx(1e6 + 8 * TURN)


def test_no_link_carries_more_than_its_stripes_and_the_records(tmp_path):
    traffic = flows(tmp_path, "start,duration,bytes,packets\n0,1,1.5e9,1e6")
    result = simulate(traffic, EXACT, "fanwall", 8)
    assert result.link_load / result.throughput == approx((1520 / 8 + 18) / 1500)


def test_records_take_their_time_at_home():
    assert gigabits(ELEPHANT, replace(EXACT, agent_speed=10 * GIGA), "fanwall", 4) == approx(
        4 / 1.1
    )


@pytest.mark.parametrize(
    ("suspect", "hops_a_stripe"),
    [(0, 1 / 2 + 1 / 32), (1 / 64, 1 / 2 + (1 + 63 / 64) / 32 + 2 * 63 / 64)],
)
def test_a_turn_or_a_chain_takes_one_hop_and_a_suspect_two(suspect, hops_a_stripe):
    """One suspect in 64 follows another, and so splits no further run."""
    result = simulate(ELEPHANT, replace(EXACT, hop=100e-6, suspect=suspect), "fanwall", 20)
    assert result.throughput == approx(8 * STRIPE / (100e-6 * hops_a_stripe))
    assert result.limit == "hand-over"


@pytest.mark.parametrize(("mtu", "stripes"), [(3000, 2), (9000, 1)])
def test_a_turn_of_jumbo_frames_is_one_stripe(mtu, stripes):
    traffic, stripe = ELEPHANT.in_packets_of(mtu), 64 * mtu
    windowed = replace(EXACT, window=6 * stripe)
    assert gigabits(traffic, windowed, "fanwall", 8) == approx(6 / stripes)
    hopping = replace(EXACT, window=math.inf, hop=1e-3)
    seconds_a_stripe = 1e-3 * (1 / stripes + 1 / 32)
    assert gigabits(traffic, hopping, "fanwall", 8) == approx(8 * stripe / seconds_a_stripe / GIGA)


def test_a_flow_stays_home_if_handing_over_would_slow_it():
    assert gigabits(ELEPHANT, replace(EXACT, hop=0.01), "fanwall", 8) == approx(1)


def test_skipping_large_flows_reports_what_goes_unseen(tmp_path):
    traffic = flows(tmp_path, "start,duration,bytes\n0,1,750000\n0,1,250000")
    result = simulate(traffic, EXACT, "skip-large", 1)
    assert (result.throughput / GIGA, result.uninspected) == approx((4, 0.75), rel=1e-3)


def test_least_loaded_avoids_the_collision_that_round_robin_makes(tmp_path):
    traffic = flows(tmp_path, "start,duration,bytes\n0,1,1e9\n0.001,0,1\n0.002,0.998,1e9")
    assert gigabits(traffic, EXACT, "pin-round-robin", 2) == approx(1, rel=0.01)
    assert gigabits(traffic, EXACT, "pin-least-loaded", 2) == approx(2, rel=0.01)


def test_servers_are_counted_for_the_peak(tmp_path):
    """A flow of 0.5 Gb/s throughout, and one of 3 Gb/s for a tenth of the time."""
    traffic = flows(tmp_path, "start,duration,bytes\n100,10,625e6\n104,1,375e6")
    found = study(traffic, EXACT, [1], None)
    assert found.demand == approx(3.5 * GIGA)
    assert (found.needed["fanwall"], found.needed["pin-least-loaded"]) == (4, None)


def test_a_flow_list_from_a_spreadsheet_reads_as_a_clean_one(tmp_path):
    clean = flows(tmp_path, "start,duration,bytes\n0,1,5000\n1,2,7000\n")
    text = 'Name, Bytes ,Start,Duration\r\n"a, b",7000,1,2\r\n,,,\r\n\r\nc, 5000,0,1\r\n'
    assert list(flows(tmp_path, text, "utf-8-sig").size) == list(clean.size)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("when,bytes\n1,2", "flows.csv:1: the first line must name"),
        ("start,duration,bytes\n0,1,2\n0,1,lots", 'flows.csv:3: bytes is "lots"'),
        ("start,duration,bytes\n0,-1,2", 'flows.csv:2: duration is "-1"'),
        ("start,duration,bytes\n0,1", 'flows.csv:2: bytes is ""'),
        ("start,duration,bytes\n", "lists no traffic"),
    ],
)
def test_a_bad_flow_list_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(FanwallError, match=message):
        flows(tmp_path, text)


def test_a_capture_of_headers_alone_gives_what_the_whole_one_does(tmp_path):
    frames = Connection(("10.0.0.2", 1), ("10.0.0.3", 2)).open().send(SERVER, bytes(10**6)).frames
    whole, headers = tmp_path / "whole.pcap", tmp_path / "headers.pcap"
    with PcapWriter(whole) as writer:
        for number, frame in enumerate(frames):
            writer.write(1000 * number, frame)
    headers.write_bytes(
        whole.read_bytes()[:16] + (64).to_bytes(4, "little") + whole.read_bytes()[20:]
    )

    for path in (whole, headers):
        traffic = load_traffic(str(path))
        assert traffic.size.sum() == sum(len(frame) - 14 for frame in frames)
        assert set(traffic.flow) == {0}
        acks = sum(len(frame) - 14 for frame in frames if frame[29] == 2)
        assert traffic.within_head(100_000).sum() == 100_000 + acks


@pytest.mark.parametrize("text", ["10G", "10 Gb/s", "10gbit", "10000Mbps", "1.25GB/s", "0.01T"])
def test_speeds_are_read_as_people_write_them(text):
    assert options.speed("demand", text) == approx(10 * GIGA)


@pytest.mark.parametrize("text", ["0", "51", "4-2", "many", "1,,2", ""])
def test_a_number_of_servers_out_of_range_is_refused(text):
    with pytest.raises(FanwallError, match="write 1 to 50"):
        options.server_counts(text, None)


def test_no_design_beats_its_servers_and_spreading_never_loses(tmp_path):
    row = st.tuples(st.floats(0, 100), st.floats(0, 100), st.integers(1, 10**10))

    @settings(max_examples=40)
    @given(st.lists(row, min_size=1, max_size=20), st.integers(1, 50))
    def check(rows, servers):
        lines = ["start,duration,bytes", *(",".join(map(str, row)) for row in rows)]
        traffic = flows(tmp_path, "\n".join(lines))
        assert traffic.size.sum() == approx(sum(row[2] for row in rows))
        speeds = {name: gigabits(traffic, AS_PLAIN, name, servers) for name in DESIGNS}
        del speeds["skip-large"]
        assert max(speeds.values()) <= speeds["paper-ideal"] * 1.000001 <= servers * 1.00001
        assert speeds["fanwall"] >= speeds["pin-hash"] * 0.999999

    check()


def test_the_command_prints_json_and_draws_a_plot(tmp_path):
    plot = tmp_path / "gain.svg"
    arguments = "elephant", "--servers", "1,4", "--demand", "10G", "--json", "--plot", plot
    ratios = "--efficiency", "3", "--head-efficiency", "0.8", "--stall", "0.001"
    printed = json.loads(subprocess.check_output([*FANWALL, "simulate", *arguments, *ratios]))
    assert (printed["hardware"]["head_efficiency"], printed["hardware"]["stall"]) == (0.8, 0.001)
    assert len(printed["results"]) == 2 * len(DESIGNS)
    assert printed["needed"]["fanwall"] == math.ceil(10 * (1 / 3 + 1 / 30))  # prefilter, records
    assert "Reorder buffer" in plot.read_text()
