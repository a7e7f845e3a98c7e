// Tells Tofino's compiler how to place metadata in PHV containers, so that the program fits.
// Nothing here changes what the program does.
#pragma once

#define QUOTED(text) #text
#define BITS(field, size) @pa_container_size("ingress", QUOTED(meta.field), size)
#define ALONE(field) @pa_solitary("ingress", QUOTED(meta.field))

// Each parameter of a session's entry takes the size of its container. These sizes keep the entry's
// action data to 8 bytes, where the compiler's own choice needs 16.
#if SLOT_BITS <= 16
BITS(slot, 16)
#endif
BITS(epoch, 16) BITS(home_bucket, 16) BITS(profile, 8)
BITS(inspect, 8) BITS(monitor, 8) BITS(reply, 8)
@pa_byte_pack("ingress", 4, "meta.inspect", "meta.slow", "meta.monitor", "meta.reply")

// Two tables in one stage cannot write the same container, so these fields each get their own.
ALONE(packet_type) ALONE(inner_vlan)
ALONE(kind) ALONE(refusal) ALONE(server) ALONE(stores_flags) ALONE(injected)
ALONE(interface) ALONE(zone) ALONE(vlan) ALONE(generation) ALONE(wired)
ALONE(picks_up) ALONE(checks_source)
ALONE(screen_error) ALONE(syn) ALONE(midstream) ALONE(land)
ALONE(blocked_source) ALONE(blocked_destination)
ALONE(src_class) ALONE(dst_class) ALONE(service) ALONE(src_port_class)
ALONE(local) ALONE(port_forward) ALONE(expected)
ALONE(source_zone) ALONE(spoofed) ALONE(rule) ALONE(verdict) ALONE(source_color)
ALONE(known) ALONE(home_bucket) ALONE(credit)
ALONE(past_handshake) ALONE(step) ALONE(new_milestones) ALONE(seen)
ALONE(tcp_validity) ALONE(closes) ALONE(server_state) ALONE(session_flags)
ALONE(proven) ALONE(flood) ALONE(needs_proof) ALONE(guard)
ALONE(to_self) ALONE(route) ALONE(gateway) ALONE(resolved) ALONE(too_big)
ALONE(route_error) ALONE(out_port) ALONE(out_interface)
ALONE(reason) ALONE(copies) ALONE(color)

#if __TARGET_TOFINO__ == 2
// p4c 1.2.5.16 gives these headers CLOTs that its own assembler then refuses.
@do_not_use_clot("egress", "hdr.short_option")
@do_not_use_clot("egress", "hdr.timestamps")
@do_not_use_clot("egress", "hdr.md5_signature")
#endif
