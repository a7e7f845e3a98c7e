"""A whole rotation of stripes, which is too many packets for a PTF test."""

from fanwall.headers import CONSTANTS, Kind, add_shim, message, split_shim
from fanwall.policy import make_plan
from fanwall.program.entries import entry
from fanwall_controller.inspection.homes_and_helpers import BUCKETS, Dispatch
from fanwall_controller.inspection.signals import controller_signals
from fanwall_lab.switches import CPU_PORT
from fanwall_softswitch.pipeline import CompiledPipeline
from ptf_tests.harness.packets import ethernet, udp
from tests.controller.cluster import PIPELINE, policy_with
from tests.softswitch import features

STRIPE = 1 << CONSTANTS["STRIPE_BITS"]


def test_stripes_use_every_bucket_in_turn_and_then_start_again():
    policy = policy_with({f"ids{n}": 10 + n for n in range(1, 8)})
    dispatch = Dispatch()
    dispatch.place_helpers({server.id: server.id for server in policy.servers})
    entries = [
        *make_plan(policy).entries,
        *controller_signals(CPU_PORT),
        *dispatch.bucket_entries(),
        entry("home_buckets", {"home_bucket": 0}, "home", server=1),
    ]
    switch = CompiledPipeline(PIPELINE.device_config, PIPELINE.p4info)
    switch.write([features.update(table_entry=PIPELINE.encode(each)) for each in entries])
    for server in policy.servers:
        replica = server.port, CONSTANTS["SERVER_REPLICA"]
        group = features.replicas("multicast_group", server.id << 8, replica)
        switch.write([features.update(**group)])
    spread = CONSTANTS["SESSION_SPREAD"]
    switch.process(CPU_PORT, message(kind=Kind.SET_FLAGS, slot=5, epoch=1, session_flags=spread))

    frame = ethernet(2, 4, None, udp("10.0.0.2", "10.0.0.3").packet())
    steered = add_shim(frame, kind=Kind.STEER, slot=5, epoch=1, interface=1)
    for tag in range(1, (BUCKETS + 8) * STRIPE):
        ((port, sent),) = switch.process(CPU_PORT, steered)
        shim, helper = split_shim(sent)[0], dispatch.helpers[tag // STRIPE % BUCKETS]
        assert (port, shim["tag"], shim["home"], shim["helper"]) == (10 + helper, tag, 1, helper)
