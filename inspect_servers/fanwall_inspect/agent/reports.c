#include "reports.h"

enum { REPORTS_PER_FRAME = 32 }; /* so that a frame fits the smallest MTU, 576 */

uint8_t *reports_open(struct reports *reports, uint32_t slot, uint16_t epoch, enum cause cause)
{
    uint32_t *latest = &reports->latest[(slot * CAUSES + cause) % QUEUED_REPORTS];
    uint32_t queued = reports->next - reports->oldest;
    uint8_t *report = reports->queue[*latest % QUEUED_REPORTS];
    if (*latest - reports->oldest < queued && report_slot(report) == slot &&
        report_epoch(report) == epoch && report_cause(report) == cause)
        return report;
    if (queued == QUEUED_REPORTS)
        return reports->overflow;

    *latest = reports->next++;
    report = memset(reports->queue[*latest % QUEUED_REPORTS], 0, REPORT_BYTES);
    set_report_slot(report, slot);
    set_report_epoch(report, epoch);
    set_report_cause(report, cause);
    return report;
}

void reports_send(struct reports *reports, struct server *server, unsigned frames)
{
    for (unsigned frame = 0; frame < frames && reports->oldest != reports->next; frame++) {
        size_t count = smaller(reports->next - reports->oldest, REPORTS_PER_FRAME);
        uint8_t *body = message_body(message_begin(server, KIND_HEARTBEAT, REPORTS_BYTES));
        set_reports_topic(body, TOPIC_SESSIONS);
        set_reports_count(body, (uint8_t)count);
        for (size_t i = 0; i < count; i++)
            memcpy(body + REPORTS_BYTES + i * REPORT_BYTES,
                   reports->queue[reports->oldest++ % QUEUED_REPORTS], REPORT_BYTES);
        message_send(server, REPORTS_BYTES + count * REPORT_BYTES);
    }
}
