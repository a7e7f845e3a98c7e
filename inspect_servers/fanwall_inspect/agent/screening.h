/* Holds a session to its profile, by what Suricata saw in each packet, before that packet leaves.
 *
 * Where Suricata should have seen something and did not, as past the reassembly depth or after a
 * `pass` rule, a profile that needs to know refuses. */
#ifndef FANWALL_SCREENING_H
#define FANWALL_SCREENING_H

#include "home.h"

/* Judges what is known of the session again, if its profile or the profiles have changed. */
void screening_refresh(struct home *home, struct session *session);

/* Takes what Suricata saw in a packet or a probe, once the packet's state shows its verdict. */
void screening_take_answer(struct home *home, struct session *session, const struct answer *answer);

/* Whether the profile lets through what Suricata has dropped for a signature. */
bool screening_forgives(const struct home *home, const struct session *session,
                        const struct answer *answer);

/* Whether it may have done so before, so that Suricata's flow is dropped but the session is not. */
bool screening_may_have_forgiven(const struct home *home, const struct session *session);

/* Whether the profile can do without Suricata's view of the packet. */
bool screening_allows_skipping(const struct home *home, const struct held *held);

static inline const struct profile *session_profile(const struct home *home,
                                                    const struct session *session)
{
    return profiles_find(home->server->profiles, session->screening.profile);
}

#endif
