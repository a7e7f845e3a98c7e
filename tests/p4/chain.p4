// Thirteen tables, each of which matches on what the one before it wrote.
#include <core.p4>
#include <tna.p4>

header value_h { bit<32> value; }
struct headers_t { value_h first; }
struct nothing_t {}

parser Parse(packet_in pkt, out headers_t hdr, out nothing_t meta,
             out ingress_intrinsic_metadata_t intrinsic) {
    state start {
        pkt.extract(intrinsic);
        pkt.advance(PORT_METADATA_SIZE);
        pkt.extract(hdr.first);
        transition accept;
    }
}

control In(inout headers_t hdr, inout nothing_t meta, in ingress_intrinsic_metadata_t intrinsic,
           in ingress_intrinsic_metadata_from_parser_t parsed,
           inout ingress_intrinsic_metadata_for_deparser_t deparser,
           inout ingress_intrinsic_metadata_for_tm_t queue) {
    action write(bit<32> value) { hdr.first.value = value; }

#define LINK(name) table name { key = { hdr.first.value : exact; } actions = { write; } size = 64; }
    LINK(a) LINK(b) LINK(c) LINK(d) LINK(e) LINK(f) LINK(g)
    LINK(h) LINK(i) LINK(j) LINK(k) LINK(l) LINK(m)

    apply {
        a.apply(); b.apply(); c.apply(); d.apply(); e.apply(); f.apply(); g.apply();
        h.apply(); i.apply(); j.apply(); k.apply(); l.apply(); m.apply();
    }
}

control Deparse(packet_out pkt, inout headers_t hdr, in nothing_t meta,
                in ingress_intrinsic_metadata_for_deparser_t deparser) {
    apply { pkt.emit(hdr); }
}

parser ParseOut(packet_in pkt, out nothing_t hdr, out nothing_t meta,
                out egress_intrinsic_metadata_t intrinsic) {
    state start {
        pkt.extract(intrinsic);
        transition accept;
    }
}

control Out(inout nothing_t hdr, inout nothing_t meta, in egress_intrinsic_metadata_t intrinsic,
            in egress_intrinsic_metadata_from_parser_t parsed,
            inout egress_intrinsic_metadata_for_deparser_t deparser,
            inout egress_intrinsic_metadata_for_output_port_t port) {
    apply {}
}

control DeparseOut(packet_out pkt, inout nothing_t hdr, in nothing_t meta,
                   in egress_intrinsic_metadata_for_deparser_t deparser) {
    apply {}
}

Pipeline(Parse(), In(), Deparse(), ParseOut(), Out(), DeparseOut()) pipe;
Switch(pipe) main;
