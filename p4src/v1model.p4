// The program for BMv2 and the embedded switch. It defines the macros that the shared controls use
// for whatever differs between architectures, and wraps those controls in v1model's pipeline.
#include <core.p4>
#include <v1model.p4>

// A register has a cell for each session. An op's `body` reads and writes the cell as `value`, and
// may set `result`. RUN executes an op and keeps the result, and DO discards it.
#define REGISTER(name, T) register<T>(SESSIONS) name
#define REGISTER_OP(op, cells, T, body) \
    action op(out T result) { \
        T value; \
        result = 0; \
        cells.read(value, (bit<32>)meta.slot); \
        body \
        cells.write((bit<32>)meta.slot, value); \
    }
#define STAMPED_REGISTER(name) register<bit<32>>(SESSIONS) name
#define STAMPED_OP(op, cells, body) \
    action op(out bit<16> result) { \
        bit<32> cell; \
        result = 0; \
        cells.read(cell, (bit<32>)meta.slot); \
        stamped_t value = { cell[31:16], cell[15:0] }; \
        body \
        cells.write((bit<32>)meta.slot, value.epoch ++ value.bits); \
    }
#define RUN(op, into) op(into)
#define DO(op, T) { T unused; op(unused); }

#define DIRECT_COUNTER(name) direct_counter(CounterType.packets_and_bytes) name
#define COUNT(name) name.count()
#define COUNTER(name, cells, I) counter(cells, CounterType.packets) name
#define COUNT_AT(name, index) name.count((bit<32>)(index))
#define PACKET_METER(name, cells, I) meter(cells, MeterType.packets) name
#define BYTE_METER(name, cells, I) meter(cells, MeterType.bytes) name
#define MARK(name, index, into) name.execute_meter((bit<32>)(index), into)
#define GREEN 0
#define PAIRER(name) const bit<1> name = 0
#define PAIR(name, high, low) (high ++ low)
#define LESSER(a, b) (a < b ? a : b)

#define INGRESS_PARAMS inout standard_metadata_t standard
#define INGRESS_ARGS standard
#define EGRESS_PARAMS inout standard_metadata_t standard
#define EGRESS_ARGS standard
#define DROP mark_to_drop(standard)
#define SEND(port) standard.egress_spec = port
// Group 0 means no multicast, so without the DROP such a packet would leave by port 0.
#define TO_SERVERS(group) DROP; standard.mcast_grp = group
#define TO_CONTROLLER standard.mcast_grp = CONTROLLER_GROUP

// Each multicast group has a clone session with the same id. A packet can be cloned only once, so
// each clone session also has a replica for the controller, which Out drops unless it was asked
// for.
#define KEPT_IN_COPY @field_list(1)
#define CLONE(group) clone_preserving_field_list(CloneType.I2E, (bit<32>)group, 1)
#define COPY_TO_CONTROLLER meta.for_controller = 1; CLONE(CONTROLLER_GROUP)
#define COPY_TO_SERVERS(group) \
    meta.inside_dst = hdr.ipv4.dst; \
    meta.inside_port = hdr.ports.dst; \
    meta.inside_id = hdr.icmp.id; \
    CLONE(group)

// `if (WORTH(condition))` skips lookups whose results would go unused, which saves time in
// software.
#define WORTH(condition) (condition)

#define THROTTLE_PLACE
#define FIRST_STAGE
#define TARGET_HEADERS
#define TARGET_METADATA \
    KEPT_IN_COPY bit<32> original_src; \
    KEPT_IN_COPY bit<1> for_controller; \
    KEPT_IN_COPY bit<32> inside_dst; \
    KEPT_IN_COPY bit<16> inside_port; \
    KEPT_IN_COPY bit<16> inside_id; \
    KEPT_IN_COPY bit<1> captures_arrival; \
    KEPT_IN_COPY bit<1> captures_departure; \
    KEPT_IN_COPY bit<9> capture_port; \
    bit<1> verbatim;

#define AFTER_IPV4 meta.original_src = hdr.ipv4.src;
#define AFTER_IPV4_WITHOUT_OPTIONS
#define AFTER_TCP4
#define AFTER_UDP4
#define AFTER_SUMMED_UDP4
#define AFTER_ICMP4
#define SHIM_CASE TYPE_SHIM: shim;
#define SYN_OPTIONS syn_options

#include "capture.p4"
#include "deliver.p4"
#include "firewall.p4"

const bit<32> INGRESS_CLONE = 1;
const bit<32> EGRESS_CLONE = 2;

#define PLAIN_IPV4 hdr.ipv4.isValid() && hdr.ipv4.ihl == 5

// RFC 1624: take the old words out of the checksum and put the new ones in.
#define PATCH_CHECKSUM(checksum) \
    hash(checksum, HashAlgorithm.csum16, 16w0, { \
        ~checksum, ~meta.original_src, ~meta.original_dst, ~meta.src_port, ~meta.dst_port, \
        hdr.ipv4.src, hdr.ipv4.dst, hdr.ports.src, hdr.ports.dst }, 17w65536)

parser Parse(packet_in pkt, out headers_t hdr, inout meta_t meta,
             inout standard_metadata_t standard) {
    state start {
        meta.in_port = standard.ingress_port;
        transition link;
    }
#include "parser.p4"
}

control Verify(inout headers_t hdr, inout meta_t meta) {
    apply {
        verify_checksum(PLAIN_IPV4, IPV4_FIELDS, hdr.ipv4.checksum, HashAlgorithm.csum16);
    }
}

control In(inout headers_t hdr, inout meta_t meta, inout standard_metadata_t standard) {
    Firewall() firewall;
    Capture() capture;

    apply {
        meta.bad_checksum = standard.checksum_error;
        firewall.apply(hdr, meta, standard);
        capture.apply(hdr, meta, standard);
    }
}

// Delivers the packet, and corrects its transport checksum.
control Emit(inout headers_t hdr, inout meta_t meta, inout standard_metadata_t standard) {
    Deliver() deliver;

    // A clone has the headers that the packet arrived with, so make ingress's changes again.
    action repeat_ingress() {
        if (meta.wired == 0) {
            hdr.vlan.setInvalid();
        }
        if (meta.translated == 1 && meta.monitor == 1) {
            hdr.ipv4.dst = meta.inside_dst;
            hdr.ports.dst = meta.inside_port;
            hdr.icmp.id = meta.inside_id;
        }
    }

    apply {
        if (standard.instance_type == INGRESS_CLONE) {
            repeat_ingress();
            if (meta.replica == CONTROLLER_REPLICA && meta.for_controller == 0) {
                DROP;
            }
        }
        deliver.apply(hdr, meta, standard);
        if (meta.clamps == 1) {
            hash(hdr.tcp.checksum, HashAlgorithm.csum16, 16w0,
                 { ~hdr.tcp.checksum, meta.old_mss_complement, hdr.mss.value }, 17w65536);
        }
        if (meta.translated == 1) {
            if (hdr.tcp.isValid()) {
                PATCH_CHECKSUM(hdr.tcp.checksum);
            } else if (hdr.udp.isValid() && hdr.udp.checksum != 0) {
                PATCH_CHECKSUM(hdr.udp.checksum);
                if (hdr.udp.checksum == 0) {
                    hdr.udp.checksum = 0xffff;
                }
            } else if (hdr.icmp.isValid()) {
                hash(hdr.icmp.checksum, HashAlgorithm.csum16, 16w0,
                     { ~hdr.icmp.checksum, ~meta.src_port, hdr.icmp.id }, 17w65536);
            }
        }
    }
}

control Out(inout headers_t hdr, inout meta_t meta, inout standard_metadata_t standard) {
    Emit() emit;
    LabelCapture() label_arrival;
    LabelCapture() label_departure;

    action clone_for_controller() {
        clone_preserving_field_list(CloneType.E2E, (bit<32>)CONTROLLER_GROUP, 1);
    }

    apply {
        meta.replica = standard.egress_rid;
        if (standard.instance_type == EGRESS_CLONE && !hdr.shim.isValid()) {
            label_departure.apply(hdr, meta, 1);
        } else if (standard.instance_type == INGRESS_CLONE && meta.captures_arrival == 1 &&
                   meta.replica == CONTROLLER_REPLICA) {
            label_arrival.apply(hdr, meta, 0);
            meta.verbatim = 1;
            // The capture has taken the replica that was to announce a close, so make another.
            if (meta.for_controller == 1) {
                clone_for_controller();
            }
        } else {
            emit.apply(hdr, meta, standard);
            if (meta.captures_departure == 1 && meta.replica == 0) {
                meta.capture_port = standard.egress_port;
                clone_for_controller();
            }
        }
    }
}

control Update(inout headers_t hdr, inout meta_t meta) {
    apply {
        update_checksum(PLAIN_IPV4 && meta.verbatim == 0, IPV4_FIELDS, hdr.ipv4.checksum,
                        HashAlgorithm.csum16);
    }
}

control Deparse(packet_out pkt, in headers_t hdr) {
    apply {
        pkt.emit(hdr);
    }
}

V1Switch(Parse(), Verify(), In(), Out(), Update(), Deparse()) main;
