/* Starts and ends the time in which helpers may hold some of a session's packets. Outside it the
 * switch delivers every packet to the home in order, so a gap in the tags needs no attention. */
#ifndef FANWALL_STRIPING_H
#define FANWALL_STRIPING_H

#include "home.h"

/* `synced` is false if an earlier home may have left packets or orders with the helpers. */
void striping_start(struct home *home, struct session *session, bool synced);

/* Drops all that depends on helpers, and ends the striping. */
void striping_abort(struct home *home, struct session *session);

/* Starts afresh if the server has been declared dead since, and keeps the list of busy sessions. */
void striping_refresh(struct home *home, struct session *session);

/* Prepares for a tag. Returns false if it is a repetition, or if later tags have gone ahead.
 * `direct` means that the packet comes straight from the switch, and so after all earlier tags. */
bool striping_expects(struct home *home, struct session *session, uint32_t tag, uint16_t stamped,
                      bool direct);

#endif
