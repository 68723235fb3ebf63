#include "cli/bench/report.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pserver.h"

#define ROW "%-26s %10s %10s %10s %7s %10s %7s\n"

static int ascending(const void *a, const void *b)
{
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

double quantile(double *values, size_t count, double share)
{
    qsort(values, count, sizeof *values, ascending);
    return count ? values[(size_t)(share * (double)(count - 1) + 0.5)] : 0;
}

struct cell {
    char text[24];
};

static struct cell cell(bool present, double value, const char *unit)
{
    struct cell cell = {"-"};
    if (strcmp(unit, " s") == 0 && value < 1) {
        unit = value < 1e-3 ? " us" : " ms";
        value *= value < 1e-3 ? 1e6 : 1e3;
    }
    if (present) snprintf(cell.text, sizeof cell.text, "%.*f%s", value < 10 ? 2 : value < 100, value, unit);
    return cell;
}

void report_add(struct report *report, struct result *result)
{
    size_t rounds = result->rounds;
    double ratios[MAX_ROUNDS];
    for (size_t i = 0; i < rounds; i++)
        ratios[i] = result->ceilings[i] ? result->values[i] / result->ceilings[i] : 0;
    double value = quantile(result->values, rounds, 0.5), ceiling = quantile(result->ceilings, rounds, 0.5);
    double ratio = quantile(ratios, rounds, 0.5), p99 = quantile(result->p99s, rounds, 0.5);
    double rate = quantile(result->steps_per_second, rounds, 0.5),
           bytes_per_second = rate * (double)result->step_bytes;
    if (report->rows) {
        json_t *row = json_pack("{s:s, s:s, s:f}", "name", result->name, "unit", result->unit, "p50", value);
        if (ceiling) json_object_update_new(row, json_pack("{s:f, s:f}", "ceiling", ceiling, "ratio", ratio));
        if (result->trainers)
            json_object_update_new(row, json_pack("{s:f, s:f, s:f, s:i, s:s}", "p99", p99, "steps_per_second",
                                                  rate, "bytes_per_second", bytes_per_second, "trainers",
                                                  (int)result->trainers, "transport", result->transport));
        json_array_append_new(report->rows, row);
        return;
    }
    if (!report->has_heading) printf(ROW, "workload", "p50", "p99", "steps/s", "GB/s", "ceiling", "ratio");
    report->has_heading = true;
    char unit[8];
    snprintf(unit, sizeof unit, " %s", result->unit);
    bool steps = result->trainers;
    printf(ROW, result->name, cell(true, value, unit).text, cell(steps, p99, unit).text,
           cell(steps, rate, "").text, cell(steps, bytes_per_second / 1e9, "").text,
           cell(ceiling > 0, ceiling, unit).text, cell(ceiling > 0, ratio, "x").text);
    fflush(stdout);
}

void report_finish(struct report *report)
{
    if (!report->rows) return;
    json_t *all = json_pack("{s:s, s:o}", "version", PS_VERSION, "results", report->rows);
    json_dumpf(all, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
    putchar('\n');
    json_decref(all);
}
