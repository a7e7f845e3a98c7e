/* Probes decide when a session's packets may skip the home Suricata.
 *
 * The eligibility check asks the prefilter whether the rules let the session spread at all.
 * A depth probe asks the home Suricata, now and then, whether a side has reached its tail.
 * A barrier asks again after a packet that Suricata inspected, which may have dropped the session
 * or triggered a pin (see probes.py). No packet behind a barrier leaves until it has passed.
 * The encryption test shows whether Suricata still reads payloads. If not, no verdict is needed. */
#ifndef FANWALL_PROBING_H
#define FANWALL_PROBING_H

#include "home.h"

/* `segment` may be NULL, for an empty ACK that changes nothing. */
void probing_send(struct home *home, struct session *session, struct ticket ticket,
                  enum probe question, const struct segment *segment);

/* Forgets what probes showed under earlier rules, if the rules have changed. */
void probing_refresh(struct home *home, struct session *session);

/* Forgets all that depends on Suricata still having the flow. */
void probing_forget(struct session *session);
void probing_notice_idleness(struct session *session, uint64_t idle);

/* Sends Suricata the empty ACKs that bring its TCP state past the packets that skipped it. */
void probing_catch_up(struct home *home, struct session *session);

void probing_send_barrier(struct home *home, struct session *session, struct held *held);
void probing_follow(struct home *home, struct session *session, const struct held *held);
void probing_confirm_block(struct home *home, struct session *session);
void probing_take_answer(struct session *session, const struct answer *answer);

bool probing_allows_skipping(const struct home *home, const struct session *session);

/* Whether the session's data must go to Suricata for now, to show whether Suricata reads it. */
bool probing_needs_test_packet(const struct home *home, const struct session *session);

/* Whether the session is encrypted, so that no rule can match its data and it needs no verdict. */
bool probing_is_encrypted(const struct home *home, const struct session *session);

#endif
