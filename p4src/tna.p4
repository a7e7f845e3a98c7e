// The program for Tofino 1 and 2. It defines the same macros as v1model.p4, which explains them,
// and wraps the shared controls in TNA's pipeline.
#include <core.p4>
#if __TARGET_TOFINO__ == 2
#include <t2na.p4>
#else
#include <tna.p4>
#endif

#define REGISTER(name, T) Register<T, slot_t>(SESSIONS) name
#define REGISTER_ACTION(op, cells, T, R, body) \
    RegisterAction<T, slot_t, R>(cells) op = { \
        void apply(inout T value, out R result) { \
            result = 0; \
            body \
        } \
    };
#define REGISTER_OP(op, cells, T, body) REGISTER_ACTION(op, cells, T, T, body)
#define STAMPED_REGISTER(name) REGISTER(name, stamped_t)
#define STAMPED_OP(op, cells, body) REGISTER_ACTION(op, cells, stamped_t, bit<16>, body)
#define RUN(op, into) into = op.execute(meta.slot)
#define DO(op, T) op.execute(meta.slot)

#define DIRECT_COUNTER(name) DirectCounter<bit<32>>(CounterType_t.PACKETS_AND_BYTES) name
#define COUNT(name) name.count()
#define COUNTER(name, cells, I) Counter<bit<64>, I>(cells, CounterType_t.PACKETS) name
#define COUNT_AT(name, index) name.count(index)
#define PACKET_METER(name, cells, I) Meter<I>(cells, MeterType_t.PACKETS) name
#if __TARGET_TOFINO__ == 2
// Without a fixed stage, the compiler separates Throttle's tables from their meter, and then fails.
#define THROTTLE_PLACE @stage(5)
#else
#define THROTTLE_PLACE
#endif
// Left to itself, the compiler can place a small table late and so delay all that depends on it.
#define FIRST_STAGE @stage(0)
#define BYTE_METER(name, cells, I) Meter<I>(cells, MeterType_t.BYTES) name
#define MARK(name, index, into) into = name.execute(index)
#define GREEN 0
// Only a hash unit can join two fields into an index.
#define PAIRER(name) Hash<bit<12>>(HashAlgorithm_t.IDENTITY) name
#define PAIR(name, high, low) name.get({ high, low })
#define LESSER(a, b) min(a, b)

#define INGRESS_PARAMS \
    inout ingress_intrinsic_metadata_for_deparser_t to_deparser, \
    inout ingress_intrinsic_metadata_for_tm_t to_queues
#define INGRESS_ARGS to_deparser, to_queues
#define EGRESS_PARAMS inout egress_intrinsic_metadata_for_deparser_t to_deparser
#define EGRESS_ARGS to_deparser
#define DROP to_deparser.drop_ctl = 1
#define SEND(port) to_queues.ucast_egress_port = port
// A packet can go to a port and to two groups at once.
#define TO_SERVERS(group) to_queues.mcast_grp_a = group
#define TO_CONTROLLER to_queues.mcast_grp_b = CONTROLLER_GROUP
#define COPY_TO_SERVERS(group) TO_SERVERS(group)
#define COPY_TO_CONTROLLER TO_CONTROLLER
#define KEPT_IN_COPY

// On the chip an unneeded lookup costs nothing, while a branch can cost a stage.
#define WORTH(condition) true

// TNA's egress sees none of ingress's metadata, so this header carries what it needs.
header bridge_h {
    bit<32> slot;
    bit<32> tag;
    bit<16> epoch;
    bit<8> home;
    bit<8> helper;
    bit<16> session_flags;
    bit<16> seen;
    bit<16> residue;
    bit<8> reason;
    bit<8> server;
    bit<8> interface;
    bit<8> out_interface;
    bit<8> profile;
    @padding bit<5> pad;
    bit<1> slow;
    bit<1> monitor;
    bit<1> reply;
}

#define COPY_BRIDGED(to, from, slot_type, reason_type) \
    to.slot = (slot_type)from.slot; \
    to.tag = from.tag; \
    to.epoch = from.epoch; \
    to.home = from.home; \
    to.helper = from.helper; \
    to.session_flags = from.session_flags; \
    to.seen = from.seen; \
    to.residue = from.residue; \
    to.reason = (reason_type)from.reason; \
    to.server = from.server; \
    to.interface = from.interface; \
    to.out_interface = from.out_interface; \
    to.profile = from.profile; \
    to.monitor = from.monitor; \
    to.slow = from.slow; \
    to.reply = from.reply

#define TARGET_HEADERS bridge_h bridge;
#define TARGET_METADATA \
    bit<16> residue; bit<16> new_mss; \
    bool sum_ipv4; bool sum_tcp; bool sum_tcp6; bool sum_udp; bool sum_icmp;

#include "deliver.p4"
#include "firewall.p4"

// The ingress parser subtracts the fields that NAT may change from the transport checksum, leaving
// `residue`. The egress deparser adds their final values back.
#define AFTER_IPV4 \
    ipv4_sum.add(hdr.ipv4); \
    transport_sum.subtract({ hdr.ipv4.src, hdr.ipv4.dst });
#define AFTER_IPV4_WITHOUT_OPTIONS meta.bad_checksum = (bit<1>)ipv4_sum.verify();
#define TAKE_RESIDUE(checksum) \
    transport_sum.subtract({ hdr.ports.src, hdr.ports.dst }); \
    transport_sum.subtract({ checksum }); \
    transport_sum.subtract_all_and_deposit(meta.residue);
#define AFTER_TCP4 TAKE_RESIDUE(hdr.tcp.checksum)
#define AFTER_UDP4 TAKE_RESIDUE(hdr.udp.checksum)
#define AFTER_SUMMED_UDP4
#define AFTER_ICMP4 \
    icmp_sum.subtract({ hdr.icmp.checksum, hdr.icmp.id }); \
    icmp_sum.subtract_all_and_deposit(meta.residue);
#define SHIM_CASE TYPE_SHIM: shim;
// Only egress needs the MSS.
#define SYN_OPTIONS flow

#include "tna_layout.p4"
// Metadata starts at zero, as it does on v1model.
@pa_auto_init_metadata
parser InParse(packet_in pkt, out headers_t hdr, out meta_t meta,
               out ingress_intrinsic_metadata_t arrival) {
    Checksum() ipv4_sum;
    Checksum() transport_sum;
    Checksum() icmp_sum;

    state start {
        pkt.extract(arrival);
        pkt.advance(PORT_METADATA_SIZE);
        meta.in_port = arrival.ingress_port;
        transition link;
    }
#include "parser.p4"
}

control In(inout headers_t hdr, inout meta_t meta, in ingress_intrinsic_metadata_t arrival,
           in ingress_intrinsic_metadata_from_parser_t from_parser, INGRESS_PARAMS) {
    Firewall() firewall;

    apply {
        // If the program never reads parser_err, the chip drops such packets without counting them.
        if (from_parser.parser_err != PARSER_ERROR_OK) {
            meta.packet_type = packet_type_t.MALFORMED;
        }
        firewall.apply(hdr, meta, INGRESS_ARGS);
        if (meta.reason != reason_t.SIGNALLING) {
            hdr.shim.setInvalid();
        }
        hdr.bridge.setValid();
        COPY_BRIDGED(hdr.bridge, meta, bit<32>, bit<8>);
    }
}

control InDeparse(packet_out pkt, inout headers_t hdr, in meta_t meta,
                  in ingress_intrinsic_metadata_for_deparser_t to_deparser) {
    apply {
        pkt.emit(hdr);
    }
}

#define AFTER_IPV4
#define AFTER_IPV4_WITHOUT_OPTIONS meta.sum_ipv4 = true;
#define AFTER_TCP4 meta.sum_tcp = true;
#define AFTER_UDP4
#define AFTER_SUMMED_UDP4 meta.sum_udp = true;
#define AFTER_ICMP4 meta.sum_icmp = true;
// Tofino 1's egress parses at most 160 bytes, too few for both a shim and TCP's options. So ingress
// removes the shim, except from a message that is only relayed.
#define SHIM_CASE
#define SYN_OPTIONS syn_options

parser OutParse(packet_in pkt, out headers_t hdr, out meta_t meta,
                out egress_intrinsic_metadata_t departure) {
    state start {
        pkt.extract(departure);
        meta.replica = departure.egress_rid;
        transition bridge;
    }

    state bridge {
        bridge_h bridged;
        pkt.extract(bridged);
        COPY_BRIDGED(meta, bridged, slot_t, reason_t);
        transition link;
    }
#include "parser.p4"
}

control Out(inout headers_t hdr, inout meta_t meta, in egress_intrinsic_metadata_t departure,
            in egress_intrinsic_metadata_from_parser_t from_parser, EGRESS_PARAMS,
            inout egress_intrinsic_metadata_for_output_port_t to_port) {
    Deliver() deliver;

    apply {
        deliver.apply(hdr, meta, to_deparser);
        if (meta.clamps == 1) {
            meta.new_mss = hdr.mss.value;
            if (hdr.ipv6.isValid()) {
                meta.residue = ~hdr.tcp.checksum;
                meta.sum_tcp6 = true;
            }
        }
    }
}

#define NAT_FIELDS hdr.ipv4.src, hdr.ipv4.dst, hdr.ports.src, hdr.ports.dst
// Both are zero in a packet without an MSS.
#define MSS_FIELDS meta.old_mss_complement, meta.new_mss

control OutDeparse(packet_out pkt, inout headers_t hdr, in meta_t meta,
                   in egress_intrinsic_metadata_for_deparser_t to_deparser) {
    Checksum() ipv4_sum;
    Checksum() tcp_sum;
    Checksum() tcp6_sum;
    Checksum() udp_sum;
    Checksum() icmp_sum;

    apply {
        if (meta.sum_ipv4) {
            hdr.ipv4.checksum = ipv4_sum.update(IPV4_FIELDS);
        }
        if (meta.sum_tcp) {
            hdr.tcp.checksum = tcp_sum.update({ NAT_FIELDS, MSS_FIELDS, meta.residue });
        }
        if (meta.sum_tcp6) {
            hdr.tcp.checksum = tcp6_sum.update({ MSS_FIELDS, meta.residue });
        }
        if (meta.sum_udp) {
            hdr.udp.checksum = udp_sum.update(
                data = { NAT_FIELDS, meta.residue }, zeros_as_ones = true);
        }
        if (meta.sum_icmp) {
            hdr.icmp.checksum = icmp_sum.update({ hdr.icmp.id, meta.residue });
        }
        pkt.emit(hdr);
    }
}

Pipeline(InParse(), In(), InDeparse(), OutParse(), Out(), OutDeparse()) pipe;
Switch(pipe) main;
