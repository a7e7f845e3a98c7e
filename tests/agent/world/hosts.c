/* The two ends of each flow. They mostly keep to TCP. */
#include "checksum.h"
#include "probe.h"
#include "world.h"

enum { LONGEST_PAYLOAD = 1380 };

/* A probe with its mark wiped is an ordinary empty packet, to which a payload can be added. */
static size_t build(uint8_t *out, const struct flow *flow, enum side from, struct segment segment,
                    enum content content)
{
    struct probe_plan plan = {from ? tuple_reversed(&flow->tuple) : flow->tuple, flow->vlan,
                              segment, 0};
    bool is_udp = plan.tuple.protocol == PROTOCOL_UDP;
    plan.tuple.protocol = PROTOCOL_TCP;
    size_t length = probe_build(out, &plan, (uint8_t[SECRET_BYTES]){0});
    uint8_t *ip = out + TYPE_BYTES + (flow->vlan ? VLAN_BYTES : 0);
    uint8_t *ports = ip + (plan.tuple.version == 4 ? IPV4_BYTES : IPV6_BYTES);
    if (is_udp)
        length = (size_t)(ports + UDP_HEADER_BYTES - out);
    if (segment.length > 0) {
        memset(out + length, (int)flow->tag, segment.length);
        out[length] = (uint8_t)content;
        store_bytes(out + length + 1, sizeof flow->tag, flow->tag);
        length += segment.length;
    }
    size_t transport = (size_t)(out + length - ports);
    if (plan.tuple.version == 4) {
        set_ipv4_protocol(ip, flow->tuple.protocol);
        set_ipv4_length(ip, (uint16_t)(IPV4_BYTES + transport));
        set_ipv4_id(ip, (uint16_t)flow->tag);
        set_ipv4_checksum(ip, 0);
        set_ipv4_checksum(ip, be16toh(checksum(ip, IPV4_BYTES)));
    } else {
        set_ipv6_protocol(ip, flow->tuple.protocol);
        set_ipv6_length(ip, (uint16_t)transport);
        set_ipv6_label(ip, (uint16_t)flow->tag);
    }
    if (is_udp)
        set_udp_length(ports + PORTS_BYTES, (uint16_t)transport);
    uint8_t *sum = ports + PORTS_BYTES + (is_udp ? UDP_CHECKSUM_AT : TCP_CHECKSUM_AT);
    store_bytes(sum, 2, 0);
    store_bytes(sum, 2, be16toh(transport_checksum(ip, flow->tuple.protocol, ports, transport)));
    return length;
}

static void emit(struct world *world, unsigned index, enum side from, struct segment segment,
                 enum content content)
{
    struct flow *flow = &world->flows[index];
    uint8_t bytes[FRAME_BYTES];
    segment.has_timestamp = flow->timestamps;
    segment.timestamp += flow->clock;
    segment.echo = flow->clock;
    if (flow->tuple.protocol == PROTOCOL_UDP)
        segment = (struct segment){.length = segment.length};
    switch_dispatch(world, index, from, bytes, build(bytes, flow, from, segment, content));
}

void hosts_open(struct world *world, unsigned index)
{
    struct flow *flow = &world->flows[index];
    uint16_t epoch = flow->epoch + 1;
    flow->tuple = (struct tuple){
        .address = {{10, 0, 0, 1}, {10, 0, 0, 2}},
        .port = {(uint16_t)(FIRST_PORT + index), epoch},
        .version = choose(world, 2) ? 4 : 6,
        .protocol = choose(world, 4) == 3 ? PROTOCOL_UDP : PROTOCOL_TCP,
    };
    flow->epoch = epoch;
    flow->flags = 0;
    flow->vlan = choose(world, 2) ? 0 : 7;
    flow->home = choose_server(world, world->controller.keeping);
    flow->timestamps = choose(world, 2);
    flow->clear_packets = choose(world, 4) ? UINT32_MAX : choose(world, 64);
    flow->is_suspicious = choose(world, 8) == 7;
    flow->clock = 1;
    flow->exact = true;
    flow->reference = (struct flow_state){0};
    EACH_MACHINE(machine, world)
        machine->flows[index] = (struct flow_state){0};
    if (flow->tuple.protocol == PROTOCOL_UDP) {
        emit(world, index, CLIENT, (struct segment){.length = SHORTEST_PAYLOAD}, PLAIN);
        return;
    }

    for (unsigned side = CLIENT; side <= SERVER; side++) {
        flow->scale[side] = (uint8_t)choose(world, LARGEST_SCALE + 1);
        flow->next[side] = flow->acked[side] = 0U - choose(world, 200) * 1000U; /* soon to wrap */
        flow->edge[side] = flow->next[side] + 60000;
    }
    for (unsigned side = CLIENT; side <= SERVER; side++) {
        struct segment syn = {
            .seq = flow->next[side] - 1,
            .ack = side ? flow->next[CLIENT] : 0,
            .flags = FLAG_SYN | (side ? FLAG_ACK : 0),
            .window = 60000,
            .has_scale = true,
            .scale = flow->scale[side],
        };
        emit(world, index, side, syn, PLAIN);
    }
    struct segment ack = {flow->next[CLIENT], flow->next[SERVER], .flags = FLAG_ACK, .window = 1};
    emit(world, index, CLIENT, ack, PLAIN);
}

static void misbehave(struct world *world, struct segment *segment)
{
    uint32_t distance = choose(world, 256) << choose(world, 24);
    switch (choose(world, 16)) {
    case 0:
        segment->flags |= (uint8_t)(1 << choose(world, 6));
        break;
    case 1:
        segment->seq += distance;
        break;
    case 2:
        segment->ack += distance;
        break;
    case 3:
    case 4:
        segment->ack -= distance;
        break;
    case 5:
    case 6:
        segment->timestamp = 0U - distance;
        break;
    default:
        segment->seq -= distance;
    }
}

void hosts_send(struct world *world, unsigned index)
{
    struct flow *flow = &world->flows[index];
    uint32_t habit = choose(world, 256);
    enum side from = (habit % 4 == 0) ^ (flow->epoch % 2);
    bool is_receiver = habit % 4 == 0 && habit % 32 != 0;
    flow->clock += habit % 8 == 1;

    uint32_t length = is_receiver ? 0 : SHORTEST_PAYLOAD + choose(world, 256) * 5;
    if (flow->tuple.protocol == PROTOCOL_TCP)
        length = (uint32_t)smaller(length, flow->edge[from] - flow->next[from]);
    length = length < SHORTEST_PAYLOAD ? 0 : length;
    flow->acked[!from] += (flow->next[!from] - flow->acked[!from]) >> (habit % 3 == 0);
    struct segment segment = {
        .seq = flow->next[from],
        .ack = flow->acked[!from],
        .length = (uint16_t)smaller(length, LONGEST_PAYLOAD),
        .window = (uint16_t)(UINT16_MAX >> choose(world, 4)),
        .flags = FLAG_ACK,
    };
    uint32_t luck = choose(world, 512);
    if (luck < 4) {
        misbehave(world, &segment);
    } else {
        flow->next[from] += segment.length;
        flow->edge[!from] =
            later(flow->edge[!from], segment.ack + ((uint32_t)segment.window << flow->scale[from]));
    }
    enum content content = luck >= (flow->is_suspicious ? 256 : 500) ? ALERTS : PLAIN;
    if (luck == 499)
        content = choose(world, ENCRYPTED);
    if (flow->clear_packets == 0)
        content = ENCRYPTED;
    else
        flow->clear_packets--;
    emit(world, index, from, segment, segment.length ? content : PLAIN);
}
