// Where Tofino's compiler puts metadata. Nothing here changes what the program does.
#ifndef TNA_LAYOUT_P4
#define TNA_LAYOUT_P4

#define QUOTED(text) #text
#define BITS(field, size) @pa_container_size("ingress", QUOTED(meta.field), size)
#define ALONE(field) @pa_solitary("ingress", QUOTED(meta.field))

// A session's parameters take whole containers in its entry, and so come to 8 bytes and not 16.
#if SLOT_BITS <= 16
BITS(slot, 16)
#endif
BITS(epoch, 16) BITS(home_bucket, 16) BITS(inspect, 8) BITS(monitor, 8) BITS(reply, 8)

// Two tables cannot write one container in the same stage.
ALONE(shape) ALONE(inner_vlan)
ALONE(kind) ALONE(refusal) ALONE(server) ALONE(stores_flags) ALONE(injected)
ALONE(interface) ALONE(zone) ALONE(vlan) ALONE(generation) ALONE(wired)
ALONE(picks_up) ALONE(checks_source)
ALONE(flaw) ALONE(syn) ALONE(midstream) ALONE(land)
ALONE(blocked_source) ALONE(blocked_destination)
ALONE(src_class) ALONE(dst_class) ALONE(service) ALONE(src_port_class)
ALONE(source_zone) ALONE(spoofed) ALONE(rule) ALONE(verdict) ALONE(source_color)
ALONE(known) ALONE(inspect) ALONE(home_bucket) ALONE(credit)
ALONE(past_handshake) ALONE(step) ALONE(sets) ALONE(seen) ALONE(conduct) ALONE(closes)
ALONE(cover) ALONE(session_flags) ALONE(bucket)
ALONE(routed) ALONE(gateway) ALONE(resolved) ALONE(too_big)
ALONE(hindrance) ALONE(out_port) ALONE(out_interface)
ALONE(reason) ALONE(copies) ALONE(color)

#endif
