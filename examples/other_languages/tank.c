/* A leaking tank that should stay half full.
 *
 *     cc -O2 tank.c -o tank -lm
 *     covey train ppo exec:./tank --steps 1e5
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint32_t luck;
static double level, leak;
static int steps;

/* Between 0 and 1. All chance comes from the episode's seed, so a run can be repeated. */
static double drawn(void) {
    luck = luck * 1664525u + 1013904223u;
    return luck / 4294967296.0;
}

/* The number after a key, which is enough of JSON for these messages. */
static double number(const char *line, const char *key, double usual) {
    const char *found = strstr(line, key);
    if (!found) return usual;
    found += strlen(key);
    return strtod(found + strspn(found, ": ["), NULL);
}

int main(void) {
    char line[4096];
    setvbuf(stdout, NULL, _IOLBF, 4096); /* each line is sent at once */
    puts("{\"covey\": 1, \"observation_space\": {\"box\": {\"low\": [0], \"high\": [2]}},"
         " \"action_space\": {\"box\": {\"low\": [0], \"high\": [0.2]}}, \"state\": true}");
    while (fgets(line, sizeof line, stdin) && !strstr(line, "\"close\"")) {
        if (strstr(line, "\"reset\"")) {
            luck = (uint32_t)number(line, "\"seed\"", 0) * 2654435761u;
            leak = number(line, "\"leak\"", 0.1); /* --env-arg leak=0.2 */
            level = 2 * drawn();
            steps = 0;
            printf("{\"observation\": [%.17g]}\n", level);
        } else if (strstr(line, "\"action\"")) {
            level += number(line, "\"action\"", 0) - leak * (0.5 + drawn()) * sqrt(level);
            double spilled = fmax(level - 2, 0);
            level = fmax(level - spilled, 0);
            printf("{\"observation\": [%.17g], \"reward\": %.17g, \"terminated\": false,"
                   " \"truncated\": %s, \"info\": {\"spilled\": %.17g}}\n",
                   level, -fabs(level - 1), ++steps == 100 ? "true" : "false", spilled);
        } else if (strstr(line, "\"get_state\"")) { /* this and the next are optional */
            printf("{\"state\": {\"level\": %.17g, \"luck\": %lu, \"steps\": %d}}\n", level,
                   (unsigned long)luck, steps);
        } else if (strstr(line, "\"set_state\"")) {
            level = number(line, "\"level\"", 0);
            luck = (uint32_t)number(line, "\"luck\"", 0);
            steps = (int)number(line, "\"steps\"", 0);
            puts("{\"state\": true}");
        } else {
            puts("{\"error\": \"That message is unknown.\"}");
        }
    }
    return 0;
}
