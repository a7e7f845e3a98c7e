/* Blocks a TCP connection inside a tunnel after a parser error, without ending the tunnel's
 * session. The agent does not decode tunnels, so it drops each of the tunnel's packets that has the
 * connection's two ports side by side anywhere in its first bytes. */
#ifndef FANWALL_TUNNELS_H
#define FANWALL_TUNNELS_H

#include "home.h"

void tunnels_ban(struct home *home, struct session *session, const uint16_t ports[2]);
bool tunnels_is_banned(struct home *home, const struct held *held);

#endif
