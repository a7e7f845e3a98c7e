#include "checksum.h"

#include "headers.h"

typedef uint32_t words __attribute__((vector_size(16)));

/* Adds 16-bit words in vectors. No element overflows, as an IP packet has at most 65,535 bytes. */
static uint64_t add_bytes(const uint8_t *bytes, size_t length)
{
    words whole = {0};
    words high = {0};
    for (; length >= 2 * sizeof(words); bytes += 2 * sizeof(words), length -= 2 * sizeof(words)) {
        words first;
        words second;
        memcpy(&first, bytes, sizeof first);
        memcpy(&second, bytes + sizeof first, sizeof second);
        whole += first + second;
        high += (first >> 16) + (second >> 16);
    }
    words halves = whole - (high << 16) + high;
    uint64_t sum = (uint64_t)halves[0] + halves[1] + halves[2] + halves[3];

    for (; length >= sizeof(uint32_t); bytes += sizeof(uint32_t), length -= sizeof(uint32_t)) {
        uint32_t word;
        memcpy(&word, bytes, sizeof word);
        sum += word;
    }
    for (size_t i = 0; i < length; i++)
        sum += htobe16((uint16_t)(i % 2 ? bytes[i] : bytes[i] << 8));
    return sum;
}

static uint16_t fold(uint64_t sum)
{
    while (sum >> 16)
        sum = (sum & UINT16_MAX) + (sum >> 16);
    return (uint16_t)~sum;
}

uint16_t checksum(const uint8_t *bytes, size_t length)
{
    return fold(add_bytes(bytes, length));
}

uint16_t transport_checksum(const uint8_t *ip, uint8_t protocol, const uint8_t *bytes,
                            size_t length)
{
    uint64_t addresses = ipv4_version(ip) == 4
                             ? add_bytes(ip + IPV4_SRC_AT, IPV4_BYTES - IPV4_SRC_AT)
                             : add_bytes(ip + IPV6_SRC_AT, IPV6_BYTES - IPV6_SRC_AT);
    return fold(addresses + htobe16(protocol) + htobe16((uint16_t)length) +
                add_bytes(bytes, length));
}
