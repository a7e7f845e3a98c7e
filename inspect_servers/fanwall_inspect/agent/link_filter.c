#include "link_filter.h"

#include <errno.h>
#include <linux/filter.h>
#include <sys/socket.h>

_Static_assert(KIND_ANSWER - KIND_RECORDS == 3 && KIND_RECALL - KIND_GO == 2 &&
                   KIND_GO == KIND_ANSWER + 1,
               "the filter tests for ranges of kinds");

#define LENGTH(program) (sizeof(program) / sizeof *(program))

enum { DOORBELL_TESTS = 10 }; /* instructions, at the start of the program */

static int attach(const struct ring *ring, struct sock_fprog filter)
{
    int failed = setsockopt(ring_fd(ring), SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter);
    return failed ? errno : 0;
}

int link_filter(const struct ring *ring, const struct workers *workers, bool is_doorbell)
{
    /* A jump's two numbers are how many instructions to pass over if it holds, and if not. */
    struct sock_filter program[] = {
        /* The doorbell ignores records, and a stripe's packets between its first and its last. */
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, SHIM_AT + SHIM_KIND_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, KIND_RECORDS, 7, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, KIND_INSPECT, 0, 7),
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, SHIM_AT + SHIM_HELPER_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 5, 0),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SHIM_AT + SHIM_TAG_AT),
        BPF_STMT(BPF_ALU | BPF_ADD | BPF_K, 1),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, STRIPE_PACKETS - 1),
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, 1, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, 0),
        /* Both sockets take only this worker's frames, and no CHALLENGE. */
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, SHIM_AT + SHIM_KIND_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, KIND_CHALLENGE, 15, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, KIND_INSPECT, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, KIND_RECORDS, 0, 12), /* others go to every worker */
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, KIND_RECALL, 11, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, KIND_GO, 4, 2),
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, SHIM_AT + SHIM_HELPER_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 2),
        /* For a home, by slot. */
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SHIM_AT + SHIM_SLOT_AT),
        BPF_STMT(BPF_JMP | BPF_JA, 4),
        /* For a helper, by a hash of the stripe. A remainder would follow the servers' rotation. */
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SHIM_AT + SHIM_TAG_AT),
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, STRIPE_BITS),
        BPF_STMT(BPF_ALU | BPF_MUL | BPF_K, GOLDEN_RATIO),
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 16),
        BPF_STMT(BPF_ALU | BPF_MOD | BPF_K, workers->others + 1),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, workers->index, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, is_doorbell ? SHORTEST_FRAME : UINT32_MAX),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    size_t first = is_doorbell ? 0 : DOORBELL_TESTS;
    return attach(ring, (struct sock_fprog){LENGTH(program) - first, program + first});
}

/* A source's SYNs and RSTs must all meet the worker that has their key and their proof. */
int link_filter_challenges(const struct ring *ring, const struct workers *workers)
{
    enum { IP_AT = PACKET_AT + TYPE_BYTES };
    struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, SHIM_AT + SHIM_KIND_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, KIND_CHALLENGE, 0, 19),
        /* X becomes the length of the VLAN tags. */
        BPF_STMT(BPF_LDX | BPF_IMM, 0),
        BPF_STMT(BPF_LD | BPF_H | BPF_IND, PACKET_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TYPE_IPV4, 10, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TYPE_IPV6, 7, 0),
        BPF_STMT(BPF_LDX | BPF_IMM, VLAN_BYTES),
        BPF_STMT(BPF_LD | BPF_H | BPF_IND, PACKET_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TYPE_IPV4, 6, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TYPE_IPV6, 3, 0),
        BPF_STMT(BPF_LDX | BPF_IMM, MOST_TAG_BYTES),
        BPF_STMT(BPF_LD | BPF_H | BPF_IND, PACKET_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, TYPE_IPV4, 2, 0),
        /* A hash of the source's last four bytes. Its low bits have already chosen the server. */
        BPF_STMT(BPF_LD | BPF_W | BPF_IND, IP_AT + IPV6_DST_AT - sizeof(uint32_t)),
        BPF_STMT(BPF_JMP | BPF_JA, 1),
        BPF_STMT(BPF_LD | BPF_W | BPF_IND, IP_AT + IPV4_SRC_AT),
        BPF_STMT(BPF_ALU | BPF_MUL | BPF_K, GOLDEN_RATIO),
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 16),
        BPF_STMT(BPF_ALU | BPF_MOD | BPF_K, workers->others + 1),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, workers->index, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    return attach(ring, (struct sock_fprog){LENGTH(program), program});
}
