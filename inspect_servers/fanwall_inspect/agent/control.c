#include "control.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void say(const char *line)
{
    if (puts(line) == EOF || fflush(stdout) == EOF)
        err(1, "cannot report to the supervisor");
}

static bool parse_hex(const char *text, uint8_t *bytes, size_t count)
{
    if (strlen(text) != 2 * count || strspn(text, "0123456789abcdefABCDEF") != 2 * count)
        return false;
    for (size_t i = 0; i < count; i++)
        bytes[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], 0}, NULL, 16);
    return true;
}

/* Returns NULL, and tells the supervisor why, if the file is of no use. */
static struct prefilter *open_prefilter(const struct control *control, uint64_t digest)
{
    int file = openat(control->config, PREFILTER_FILE, O_RDONLY | O_CLOEXEC);
    const char *why = file < 0 ? strerror(errno) : "it is damaged, or is for other rules";
    struct prefilter *prefilter = NULL;
    if (file >= 0) {
        prefilter = prefilter_open(file, digest);
        close(file);
    }
    if (!prefilter && printf("unusable %s\n", why) < 0)
        err(1, "cannot report to the supervisor");
    return prefilter;
}

static bool set_rules(const struct control *control, struct agent *agent, const char *text)
{
    char *end = NULL;
    uint64_t digest = strtoull(text, &end, 16);
    if (end == text || *end)
        return false;
    if (digest == 0 || digest != agent->server.digest)
        agent_set_rules(agent, digest, digest ? open_prefilter(control, digest) : NULL);
    say("ok");
    return true;
}

/* Old profiles might permit what the new ones refuse, so they go even if those cannot be read. */
static bool set_profiles(const struct control *control, struct agent *agent, const char *text)
{
    uint8_t hash[HASH_BYTES];
    if (*text && !parse_hex(text, hash, sizeof hash))
        return false;
    struct profiles *profiles = *text ? profiles_open(control->config, hash) : NULL;
    if (*text && !profiles && printf("unreadable %s\n", strerror(errno)) < 0)
        err(1, "cannot report to the supervisor");
    agent_set_profiles(agent, profiles);
    say("ok");
    return true;
}

static bool set_affinity(struct agent *agent, const char *text)
{
    if (text[0] < '0' || text[0] > '0' + AFFINITY_ALL || text[1])
        return false;
    agent->affinity = (enum affinity)(text[0] - '0');
    return true;
}

static bool execute(struct control *control, struct agent *agent, const char *verb, const char *arg)
{
    if (strcmp(verb, "secret") == 0)
        return control->has_secret = parse_hex(arg, agent->server.secret, SECRET_BYTES);
    if (strcmp(verb, "rules") == 0)
        return control->has_secret && set_rules(control, agent, arg);
    if (strcmp(verb, "profiles") == 0)
        return set_profiles(control, agent, arg);
    if (strcmp(verb, "affinity") == 0)
        return set_affinity(agent, arg);
    if (strcmp(verb, "forget") != 0 || strcmp(arg, "home") != 0)
        return false;
    agent_forget_home(agent);
    return true;
}

bool control_read(struct control *control, struct agent *agent)
{
    char input[sizeof control->line];
    ssize_t count = read(STDIN_FILENO, input, sizeof input);
    for (ssize_t i = 0; i < count; i++) {
        if (control->length == sizeof control->line)
            errx(1, "a control line is too long");
        control->line[control->length++] = input[i];
        if (input[i] != '\n')
            continue;
        control->line[control->length - 1] = '\0';
        control->length = 0;
        char *rest = control->line;
        const char *verb = strsep(&rest, " ");
        if (!rest || !execute(control, agent, verb, rest))
            errx(1, "cannot obey the control line that starts with \"%s\"", verb);
    }
    return count > 0;
}

void control_report(struct control *control, const struct agent *agent)
{
    if (control->ready != agent_is_ready(agent)) {
        control->ready = !control->ready;
        say(control->ready ? "ready" : "unready");
    }
    bool hung = suricata_is_hung(&agent->suricata);
    if (hung && !control->hung)
        say("hung");
    control->hung = hung;
}
