/* Tells the controller why a session is not spread, whenever that changes. */
#ifndef FANWALL_STAY_H
#define FANWALL_STAY_H

#include "home.h"

void stay_report(struct home *home, struct session *session);

#endif
