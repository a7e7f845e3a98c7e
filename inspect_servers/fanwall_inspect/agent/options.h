/* The agent's command line, which supervisor.py writes. */
#ifndef FANWALL_OPTIONS_H
#define FANWALL_OPTIONS_H

#include <sys/types.h>

#include "workers.h"

enum port { LINK, HOME_FEED, HOME_BACK, REJECTS, PORTS };

struct options {
    const char *interfaces[PORTS];
    const char *namespace; /* the network namespace of every interface but the link, or NULL */
    uint32_t mtu;
    uint32_t series; /* Suricata's major version */
    struct workers workers;
    int drop_log;    /* the inherited pipe on which the home Suricata logs its drops */
    int config;      /* the inherited directory in which the prefilter is installed */
    int shared_file; /* an inherited, empty file that all workers map */
    uid_t uid;       /* the user to become once the interfaces are open */
    gid_t gid;
};

/* Exits with a message if an option is wrong. */
struct options options_parse(int argc, char **argv);

#endif
