/* Decides what follows when the home Suricata drops a packet or a probe.
 *
 * After a parser error Suricata drops only that packet. A failed TCP parser stays off, which would
 * let a sender switch off its rules, so the agent ends the session unless that parser is known to
 * fail on ordinary traffic. A UDP datagram is inspected again by the packet rules. */
#ifndef FANWALL_DROP_H
#define FANWALL_DROP_H

#include "home.h"

/* Takes what any drop by the home Suricata, of a packet or of a probe, shows of the session. */
void drop_take_record(struct home *home, struct session *session, const struct answer *answer);

/* Then, for a packet: drops it, or queues it for a second try. */
void drop_take_packet(struct session *session, struct held *held, struct drop_record record);

/* Ends a session that Suricata has not dropped, and resets it if it is TCP. */
void drop_abandon(struct home *home, struct session *session);

/* Moves the session to a twin of its flow, where `held`, if not NULL, is inspected again. */
void drop_restart(struct session *session, struct held *held, enum restart why);

/* Discards what Suricata made for a `reject` rule in answer to the packet. */
void drop_forgive(struct home *home, struct held *held);

/* Takes a packet that the home Suricata made for a `reject` rule. It takes its cause's place. */
void drop_take_reject(struct home *home, const uint8_t *frame, size_t length);

/* Answers a dropped packet whose bytes are here, if its sender would otherwise wait in vain. */
void drop_answer(struct home *home, const struct held *held, enum cause cause);

#endif
