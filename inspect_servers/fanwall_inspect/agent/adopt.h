/* Suricata drops a session whose start it has not seen, so the agent makes up a handshake. Its
 * sequence numbers lead up to the next packet. Its window scales come from the session flags, or
 * else are the largest. */
#ifndef FANWALL_ADOPT_H
#define FANWALL_ADOPT_H

#include "home.h"

/* Opens Suricata's flow ahead of the packet `next`, unless that packet opens it itself. */
void adopt_session(struct home *home, struct session *session, const struct held *next);

/* Has Suricata close the session's flow, as far as the shadow state `seen` still describes it. */
void adopt_close_flow(struct home *home, struct session *session);

/* Starts a session afresh that Suricata has forgotten, or that must move to a twin of its flow.
 * None of its tickets may be open. */
void adopt_again(struct home *home, struct session *session);

/* Opens the twin of a UDP flow in which no parser runs, for a datagram from `from`. */
void adopt_unparsed(struct home *home, struct session *session, enum side from);

#endif
