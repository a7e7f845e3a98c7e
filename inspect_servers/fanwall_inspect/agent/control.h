/* The supervisor's orders on standard input, and the agent's reports on standard output. */
#ifndef FANWALL_CONTROL_H
#define FANWALL_CONTROL_H

#include "agent.h"

struct control {
    int config; /* the directory that has the prefilter's file */
    char line[128];
    size_t length;
    bool has_secret;
    bool ready;
    bool hung;
};

/* Reads once and obeys each whole line. Returns false at the end of the input. */
bool control_read(struct control *control, struct agent *agent);

/* Reports what has changed since the last call. */
void control_report(struct control *control, const struct agent *agent);

#endif
