// Every feature of the embedded switch, chosen by a probe's `op` and answered in its `result`.
// After a change: python -m tests.softswitch.features
#include <core.p4>
#include <v1model.p4>

#define CPU_PORT 510

error { Forbidden }

@controller_header("packet_in")
header packet_in_h { bit<9> port; bit<7> pad; }

@controller_header("packet_out")
header packet_out_h { bit<7> pad; bit<9> port; }

header link_h { bit<96> macs; bit<16> type; }

header probe_h {
    bit<8> op;
    bit<3> small;
    bit<128> wide;  // straddles three words
    bit<13> odd;
    bit<64> a;
    bit<32> b;
    int<16> s;
    int<8> t;
    bit<16> sum;
    bit<128> result;
}

header extra_h { bit<4> kind; bit<12> skip; }

struct headers_t {
    packet_in_h packet_in;
    packet_out_h packet_out;
    link_h link;
    probe_h probe;
    extra_h extra;
    extra_h copy;
}

struct meta_t {
    @field_list(1) bit<32> kept;
    bit<32> lost;
    bit<2> colour;
}

#define P hdr.probe

parser Parse(packet_in pkt, out headers_t hdr, inout meta_t meta, inout standard_metadata_t std) {
    state start {
        transition select(std.ingress_port) { CPU_PORT: from_cpu; default: link; }
    }
    state from_cpu { pkt.extract(hdr.packet_out); transition accept; }
    state link {
        pkt.extract(hdr.link);
        transition select(hdr.link.type) { 0x88b5: probe; default: accept; }
    }
    state probe {
        pkt.extract(P);
        transition select(P.small, P.odd) { (7, 0x1000 &&& 0x1000): peek; default: accept; }
    }
    state peek {
        transition select(pkt.lookahead<bit<4>>()) { 0: accept; default: extra; }
    }
    state extra {
        pkt.extract(hdr.extra);
        verify(hdr.extra.kind != 15, error.Forbidden);
        pkt.advance((bit<32>)hdr.extra.skip[5:2] << 2);
        transition accept;
    }
}

control Verify(inout headers_t hdr, inout meta_t meta) {
    apply { verify_checksum(P.isValid(), { P.odd, P.a }, P.sum, HashAlgorithm.csum16); }
}

control In(inout headers_t hdr, inout meta_t meta, inout standard_metadata_t std) {
    direct_counter(CounterType.packets_and_bytes) hits;
    direct_meter<bit<2>>(MeterType.bytes) limits;
    counter(8, CounterType.packets_and_bytes) tally;
    meter(4, MeterType.packets) pace;
    register<bit<100>>(4) totals;

    action answer(bit<128> value) { P.result = value; }
    action pair(bit<5> high, bit<60> low) { P.result = (bit<128>)(high ++ low); }
    action metered() { limits.read(meta.colour); }
    action missed() { P.result = 0; }

#define ANSWERS actions = { answer; pair; @defaultonly missed; } default_action = missed;

    table short_keys { key = { P.small : exact @name("small"); } ANSWERS size = 4; }
    table exacts {
        key = { P.wide : exact @name("wide"); P.odd : exact @name("odd"); }
        ANSWERS
        counters = hits;
        size = 2097152;
    }
    table prefixes {
        key = { P.small : exact @name("small"); P.wide : lpm @name("wide"); }
        ANSWERS
        size = 1048576;
    }
    table ternaries {
        key = {
            P.a : ternary @name("a");
            P.b : ternary @name("b");
            P.odd : range @name("odd");
            P.small : optional @name("small");
        }
        ANSWERS
        size = 65536;
    }
    table constants {
        key = { P.odd : range @name("odd"); P.b : ternary @name("b"); }
        actions = { answer; missed; }
        const entries = {
            (10 .. 20, 1 &&& 1) : answer(1);
            (15 .. 4000, _) : answer(2);
            (_, 0x80000000 &&& 0xc0000000) : answer(3);
        }
        const default_action = missed;
    }
    table policed {
        key = { P.small : exact @name("small"); }
        actions = { metered; }
        meters = limits;
    }

    apply {
        if (hdr.packet_out.isValid()) {
            std.egress_spec = hdr.packet_out.port;
            hdr.packet_out.setInvalid();
            exit;
        }
        std.egress_spec = std.ingress_port;
        if (!P.isValid()) {
            std.egress_spec = hdr.link.isValid() && hdr.link.type == 0x88b6 ? 9w510 : 9w2;
            exit;
        }
        switch (P.op) {
            0: { if (short_keys.apply().miss) { P.b = -P.b; } }
            1: { exacts.apply(); }
            2: { prefixes.apply(); }
            3: { ternaries.apply(); }
            4: { constants.apply(); }
            5: { policed.apply(); P.result = (bit<128>)meta.colour; }
            6: { pace.execute_meter((bit<32>)P.small, P.result); }
            7: { tally.count((bit<32>)P.odd[3:0]); }
            8: {
                bit<100> total;
                totals.read(total, (bit<32>)P.small[1:0]);
                totals.write((bit<32>)P.small[1:0], total + P.wide[99:0]);
                P.result = (bit<128>)total;
            }
            9: { std.mcast_grp = (bit<16>)P.small; }
            10: {
                meta.kept = P.b;
                meta.lost = P.b;
                P.a = 0;
                clone_preserving_field_list(CloneType.I2E, (bit<32>)P.small, 1);
            }
            11: { mark_to_drop(std); }
            12: { truncate(20 + (bit<32>)P.odd[5:0]); }
            13: { hdr.copy = hdr.extra; hdr.extra.setInvalid(); }
            14: { hdr.extra = { 1, P.odd[11:0] }; }
            15: {
                P.result[0:0] = std.checksum_error;
                P.result[1:1] = (bit<1>)(std.parser_error == error.PacketTooShort);
                P.result[2:2] = (bit<1>)(std.parser_error == error.Forbidden);
                P.result[3:3] = (bit<1>)(std.parser_error == error.ParserInvalidArgument);
                P.result[63:32] = std.packet_length;
            }
            16: { hash(P.result, HashAlgorithm.crc16, 8w0, { P.wide }, 17w65536); }
            17: { hash(P.result, HashAlgorithm.crc32, 8w0, { P.wide }, 33w0x100000000); }
            18: { hash(P.result, HashAlgorithm.csum16, 8w0, { P.wide, P.odd }, 17w65536); }
            19: { hash(P.result, HashAlgorithm.xor16, 8w5, { P.small, P.a }, P.odd); }
            20: { hash(P.result, HashAlgorithm.identity, 8w0, { P.odd, P.b }, 64w0xffffffffff); }
            21: { hash(P.result, HashAlgorithm.crc32, 8w0, { P.odd, P.a }, P.b); }
            22: { P.result = P.wide * (bit<128>)P.a - (P.wide >> P.odd[7:0]); }
            23: { P.result = ~(P.wide << P.odd[7:0]) ^ (bit<128>)(P.a + (bit<64>)P.b); }
            24: { P.result = (bit<128>)((P.a |+| P.wide[63:0]) ++ (P.b |-| P.wide[31:0])); }
            25: { P.result = (bit<128>)(int<128>)(P.s |+| (int<16>)P.t); }
            26: { P.result = (bit<128>)(int<128>)((P.s * (int<16>)P.t) >> P.odd[4:0]); }
            27: { P.result = P.s < (int<16>)P.t || P.wide >= (bit<128>)P.a << 64 ? 128w1 : 128w0; }
        }
    }
}

control Out(inout headers_t hdr, inout meta_t meta, inout standard_metadata_t std) {
    apply {
        if (P.isValid() && (P.op == 9 || P.op == 10 || P.op == 14)) {
            P.result = std.packet_length[15:0] ++ meta.lost ++ meta.kept
                ++ std.instance_type ++ std.egress_rid;
        }
        if (std.egress_port == CPU_PORT) {
            hdr.packet_in = { std.ingress_port, 0 };
        }
    }
}

control Update(inout headers_t hdr, inout meta_t meta) {
    apply {
        update_checksum_with_payload(
            P.isValid(), { P.odd, hdr.extra.kind, P.wide, P.small }, P.sum, HashAlgorithm.csum16);
    }
}

control Deparse(packet_out pkt, in headers_t hdr) { apply { pkt.emit(hdr); } }

V1Switch(Parse(), Verify(), In(), Out(), Update(), Deparse()) main;
