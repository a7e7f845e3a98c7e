/* Checks of cookies.c on seeded flows, with a clock that the check sets. The argument names one. */
#include "probe.h"
#include "world.h"

static struct frame answer;
static struct ring link = {.capacity = 1, .frames = &answer};
static struct server server = {.link = &link, .longest_frame = FRAME_BYTES, .now = SECOND};
static struct cookies cookies;

struct client {
    struct probe_plan syn;
    uint8_t interface;
};

static uint32_t draw(void)
{
    return (uint32_t)mrand48();
}

static struct client any_client(void)
{
    struct client client = {.interface = draw() % 4};
    struct tuple *tuple = &client.syn.tuple;
    *tuple = (struct tuple){
        .port = {draw(), draw()}, .version = draw() % 2 ? 4 : 6, .protocol = PROTOCOL_TCP};
    for (size_t side = 0; side < 2; side++) {
        for (size_t i = 0; i < (tuple->version == 4 ? 4U : 16U); i++)
            tuple->address[side][i] = draw();
        tuple->address[side][0] = 1 + draw() % 223;
    }
    for (uint32_t tags = draw() % 3; tags > 0; tags--)
        client.syn.vlan = client.syn.vlan << VLAN_ID_BITS | (1 + draw() % 4094);
    /* Half of the numbers are near 0, where the range below them wraps. */
    client.syn.segment = (struct segment){.seq = draw() >> draw() % 2 * 16, .flags = FLAG_SYN};
    return client;
}

/* Returns the kind of the agent's answer, or KIND_DATA for none. */
static enum kind offer(const struct client *client)
{
    uint8_t frame[PACKET_AT + LONGEST_PROBE] = {0};
    set_shim_interface(frame + SHIM_AT, client->interface);
    size_t length = PACKET_AT + probe_build(frame + PACKET_AT, &client->syn, NULL);
    ring_empty(&link);
    cookies_take(&cookies, frame, length);
    CHECK(ring_count(&link) == 0 || answer.length <= length);
    return ring_count(&link) ? shim_kind(answer.bytes + SHIM_AT) : KIND_DATA;
}

static uint32_t fetch_cookie(const struct client *client)
{
    struct packet packet;
    CHECK(offer(client) == KIND_COOKIE);
    CHECK(packet_parse(answer.bytes + PACKET_AT, answer.length - PACKET_AT, &packet));
    CHECK(packet_checksums_hold(answer.bytes + PACKET_AT, &packet));
    struct tuple back = tuple_reversed(&client->syn.tuple);
    CHECK(memcmp(&packet.tuple, &back, sizeof back) == 0 && packet.vlan == client->syn.vlan);
    CHECK(packet.segment.flags == (FLAG_SYN | FLAG_ACK));
    CHECK(client->syn.segment.seq - packet.segment.ack <= UINT16_MAX);
    return packet.segment.ack;
}

/* Returns whether the RST was taken as a proof. */
static bool reset(struct client client, uint32_t number)
{
    uint64_t proofs = server.counters.proofs;
    client.syn.segment = (struct segment){.seq = number, .flags = FLAG_RST};
    CHECK(offer(&client) == KIND_DATA);
    return server.counters.proofs > proofs;
}

static struct client proven_client(void)
{
    struct client client = any_client();
    CHECK(reset(client, fetch_cookie(&client)));
    return client;
}

static void pass(uint64_t time)
{
    for (uint64_t end = server.now + time; server.now < end; cookies_tick(&cookies))
        server.now = smaller(server.now + TICK, end);
}

static void only_the_cookie_proves(void)
{
    for (int i = 0; i < 5000; i++) {
        struct client client = any_client();
        uint32_t cookie = fetch_cookie(&client);
        CHECK(!reset(client, cookie ^ 1U << draw() % 16));
        CHECK(offer(&client) == KIND_COOKIE);
        CHECK(reset(client, cookie));
        client.syn.tuple.port[0]++;
        CHECK(offer(&client) == KIND_PROVEN);

        struct client others[] = {client, client, client};
        others[0].syn.tuple.address[0][client.syn.tuple.version == 4 ? 3 : 15] ^= 1;
        others[1].interface++;
        others[2].syn.vlan ^= 1;
        for (size_t other = 0; other < 3; other++)
            CHECK(offer(&others[other]) == KIND_COOKIE);
    }
}

/* The keys are random, so each bound is one that chance passes less than once in 10^12 runs. */
static void guesses_rarely_hold(void)
{
    struct client client = any_client();
    unsigned held = 0;
    for (uint32_t guess = 0; guess <= UINT16_MAX; guess++)
        held += reset(client, guess);
    CHECK(held == 1);

    held = 0;
    for (int i = 0; i < 1000; i++) {
        client = any_client();
        uint32_t cookie = fetch_cookie(&client);
        struct client others[] = {client, client, client, client};
        others[0].syn.tuple.address[0][1] ^= 1;
        others[1].syn.tuple.address[1][1] ^= 1;
        others[2].syn.tuple.port[0] ^= 1;
        others[3].syn.tuple.port[1] ^= 1;
        for (size_t other = 0; other < 4; other++)
            held += reset(others[other], cookie);
    }
    CHECK(held < 10);
}

static void the_key_changes(void)
{
    enum { CLIENTS = 100 };
    struct client clients[CLIENTS];
    uint32_t numbers[CLIENTS];
    pass(KEY_LIFETIME - TICK);
    for (int i = 0; i < CLIENTS; i++) {
        clients[i] = any_client();
        numbers[i] = fetch_cookie(&clients[i]);
    }
    pass(KEY_OVERLAP);
    for (int i = 0; i < CLIENTS; i++)
        CHECK(reset(clients[i], numbers[i]));
    pass(TICK);
    unsigned held = 0;
    for (int i = 0; i < CLIENTS; i++) {
        held += reset(clients[i], numbers[i]);
        CHECK(offer(&clients[i]) == KIND_PROVEN);
    }
    CHECK(held < 5);

    struct siphash_key key = cookies.key;
    memset(&cookies, 0, sizeof cookies);
    cookies_open(&cookies, &server);
    struct siphash_key first = cookies.key;
    cookies_open(&cookies, &server);
    CHECK(memcmp(&first, &key, sizeof key) != 0 && memcmp(&first, &cookies.key, sizeof key) != 0);
}

static void a_proof_runs_out(void)
{
    struct client client = any_client();
    uint32_t cookie = fetch_cookie(&client);
    CHECK(reset(client, cookie) && reset(client, cookie));
    for (int i = 0; i < 2 * SYNS_PER_PROOF; i++)
        CHECK(offer(&client) == KIND_PROVEN);
    CHECK(reset(client, fetch_cookie(&client)));
    pass(PROOF_LIFETIME - 1);
    CHECK(offer(&client) == KIND_PROVEN);
    pass(1);
    CHECK(offer(&client) == KIND_COOKIE);
}

static void the_oldest_proofs_give_way(void)
{
    enum { NEWEST = 50 };
    struct client first = proven_client();
    struct client newest[NEWEST];
    for (int i = 0; i < 12 * PROVEN_SETS * PROVEN_WAYS; i++) {
        server.now += MICROSECOND;
        newest[i % NEWEST] = proven_client();
    }
    CHECK(offer(&first) == KIND_COOKIE);
    for (int i = 0; i < NEWEST; i++)
        CHECK(offer(&newest[i]) == KIND_PROVEN);
}

static void forged_syns_leave_nothing(void)
{
    static struct cookies before;
    memcpy(&before, &cookies, sizeof before);
    for (int i = 0; i < 20000; i++) {
        struct client forged = any_client();
        CHECK(offer(&forged) == KIND_COOKIE && offer(&forged) == KIND_COOKIE);
    }
    CHECK(memcmp((uint8_t *)&before, (uint8_t *)&cookies, sizeof before) == 0);
}

/* Reads a key and then a text, and writes their hash. */
static void hash(void)
{
    struct siphash_key key;
    uint8_t text[64];
    CHECK(fread(&key, sizeof key, 1, stdin) == 1);
    uint64_t result = siphash(&key, text, fread(text, 1, sizeof text, stdin));
    CHECK(fwrite(&result, sizeof result, 1, stdout) == 1);
}

#define OFFER(check)                                                                               \
    if (strcmp(argv[1], #check) == 0)                                                              \
    return check(), 0

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    srand48(1);
    cookies_open(&cookies, &server);
    OFFER(only_the_cookie_proves);
    OFFER(guesses_rarely_hold);
    OFFER(the_key_changes);
    OFFER(a_proof_runs_out);
    OFFER(the_oldest_proofs_give_way);
    OFFER(forged_syns_leave_nothing);
    OFFER(hash);
    return 2;
}
