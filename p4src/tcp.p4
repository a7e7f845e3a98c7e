// Tracks each TCP session's milestones: answered, established, each side's FIN, and reset. Sequence
// numbers never cause a drop; they decide only whether a segment may set a milestone. They are
// compared with numbers from the other side, which an off-path attacker can neither see nor set.
#pragma once

#include "metadata.p4"
#include "screens.p4"

control TcpState(in headers_t hdr, inout meta_t meta) {
    // These hold each side's latest ACK. measure_* gives how far a segment is ahead of the peer's.
    REGISTER(client_acks, bit<32>);
    REGISTER_OP(save_client_ack, client_acks, bit<32>, value = hdr.tcp.ack;)
    REGISTER_OP(measure_server, client_acks, bit<32>, result = hdr.tcp.seq - value;)
    REGISTER(server_acks, bit<32>);
    REGISTER_OP(save_server_ack, server_acks, bit<32>, value = hdr.tcp.ack;)
    REGISTER_OP(measure_client, server_acks, bit<32>, result = hdr.tcp.seq - value;)

    // The upper half of the server's first sequence number, which a spoofing client cannot know.
    REGISTER(handshakes, bit<16>);
    REGISTER_OP(save_handshake, handshakes, bit<16>, value = hdr.tcp.seq[31:16];)
    REGISTER_OP(measure_handshake, handshakes, bit<16>, result = hdr.tcp.ack[31:16] - value;)

    // A milestone is recorded only after the handshake step before it. Until the handshake ends,
    // the registers above may hold an earlier session's numbers, and a forged segment can provoke a
    // real RST from either end.
    STAMPED_REGISTER(milestones);
    STAMPED_OP(answer, milestones,
        if (value.epoch == meta.epoch) {
            result = value.bits;
            value.bits = value.bits | meta.new_milestones;
        } else {
            value.epoch = meta.epoch;
            value.bits = meta.new_milestones;
        })
#define RECORD_FROM(op, least) \
    STAMPED_OP(op, milestones, \
        if (value.epoch == meta.epoch) { \
            result = value.bits; \
            if (value.bits >= least) { \
                value.bits = value.bits | meta.new_milestones; \
            } \
        } else { \
            value.epoch = meta.epoch; \
            value.bits = 0; \
        })
    RECORD_FROM(establish, TCP_ANSWERED)
    RECORD_FROM(advance, TCP_ESTABLISHED)

    action event(step_t step, bit<16> milestone) {
        meta.step = step;
        meta.new_milestones = milestone;
    }

// A FIN may be ahead of the peer's last ACK by the data in flight, so allow up to 16 MiB.
#define IN_FLIGHT 0 &&& 0xff000000
// The client's ACK may have the upper half of the server's first sequence number or the next value,
// because a server may send data before the handshake ends.
#define JUST_AFTER 0 &&& 0xfffe

    table events {
        key = {
            meta.reply : ternary @name("reply");
            hdr.tcp.flags : ternary @name("flags");
            meta.client_lead : ternary @name("client_lead");
            meta.server_lead : ternary @name("server_lead");
            meta.past_handshake : ternary @name("past_handshake");
        }
        actions = { event; NoAction; }
        const entries = {
            (1, SYN &&& SYN, _, _, _) : event(step_t.ANSWER, TCP_ANSWERED);
            (1, RST &&& RST, _, 0, _) : event(step_t.LATER, TCP_RESET);
            (1, FIN &&& FIN, _, IN_FLIGHT, _) : event(step_t.LATER, TCP_SERVER_FIN);
            (0, RST &&& RST, 0, _, _) : event(step_t.LATER, TCP_RESET);
            (0, FIN &&& FIN, IN_FLIGHT, _, JUST_AFTER) :
                event(step_t.ESTABLISH, TCP_ESTABLISHED | TCP_CLIENT_FIN);
            (0, FIN &&& FIN, IN_FLIGHT, _, _) : event(step_t.LATER, TCP_CLIENT_FIN);
            (0, ACK &&& (ACK | RST), _, _, JUST_AFTER) : event(step_t.ESTABLISH, TCP_ESTABLISHED);
        }
        const default_action = NoAction;
    }

    action validity(tcp_validity_t found) {
        meta.tcp_validity = found;
    }

    action closes() {
        meta.closes = 1;
    }

#define HAS(bits) (bits) &&& (bits)
#define UNANSWERED 0 &&& TCP_ANSWERED
#define BOTH_FINS (TCP_CLIENT_FIN | TCP_SERVER_FIN)

    table transitions {
        key = {
            meta.reply : ternary @name("reply");
            hdr.tcp.flags : ternary @name("flags");
            meta.seen : ternary @name("seen");
            meta.new_milestones : ternary @name("new_milestones");
        }
        actions = { validity; closes; NoAction; }
        const entries = {
            (_, SYN &&& (SYN | ACK), HAS(TCP_RESET), _) : validity(tcp_validity_t.REOPENS);
            (_, SYN &&& (SYN | ACK), HAS(BOTH_FINS), _) : validity(tcp_validity_t.REOPENS);
            (_, _, HAS(TCP_RESET), _) : NoAction;
            (_, _, HAS(BOTH_FINS), _) : NoAction;
            (0, SYN &&& CONTROL_FLAGS, UNANSWERED, _) : NoAction;
            (1, HAS(SYN), UNANSWERED, _) : NoAction;
            (_, HAS(RST), UNANSWERED, _) : NoAction;
            // A server that still has an older connection answers the SYN with a challenge ACK.
            (1, ACK &&& 0x3f, UNANSWERED, _) : NoAction;
            (_, _, UNANSWERED, _) : validity(tcp_validity_t.INVALID);
            (_, _, HAS(TCP_ESTABLISHED), HAS(TCP_RESET)) : closes;
            (_, _, HAS(TCP_CLIENT_FIN), HAS(TCP_SERVER_FIN)) : closes;
            (_, _, HAS(TCP_SERVER_FIN), HAS(TCP_CLIENT_FIN)) : closes;
        }
        const default_action = NoAction;
    }

#define TRACKED (meta.known == 1 && hdr.tcp.isValid() && meta.reason == reason_t.NONE)

    apply {
        if (TRACKED) {
            if (meta.reply == 1) {
                RUN(measure_server, meta.server_lead);
            } else if (hdr.tcp.flags[4:4] == 1) {
                DO(save_client_ack, bit<32>);
            }
            if (meta.reply == 0) {
                RUN(measure_client, meta.client_lead);
            } else if (hdr.tcp.flags[4:4] == 1) {
                DO(save_server_ack, bit<32>);
            }
            if (meta.reply == 0) {
                RUN(measure_handshake, meta.past_handshake);
            } else if (hdr.tcp.flags[1:1] == 1) {
                DO(save_handshake, bit<16>);
            }
        }
        if (TRACKED) {
            events.apply();
        } else if (meta.kind == kind_t.QUERY) {
            meta.step = step_t.ANSWER;
            meta.new_milestones = hdr.shim.session_flags;
        }
        if (meta.step == step_t.ANSWER) {
            RUN(answer, meta.seen);
        } else if (meta.step == step_t.ESTABLISH) {
            RUN(establish, meta.seen);
        } else if (TRACKED) {
            RUN(advance, meta.seen);
        }
        if (TRACKED) {
            transitions.apply();
        }
    }
}
